package containerd

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/criguard/criguard/runtime/execwatch"
)

var epoch = time.Unix(1_000_000, 0)

func ms(n int) time.Time {
	return epoch.Add(time.Duration(n) * time.Millisecond)
}

// script drives a ledger with times in milliseconds.
type script struct {
	ledger
	t *testing.T
}

func (s *script) send(at int) *entry {
	return s.enter(ms(at), execwatch.Request{Timeout: 1, Guarded: true}.Forwarded(s.hasTimeout))
}

func (s *script) add(at int, id string) { s.added(ms(at), ms(at), id) }

// run adds an exec that starts 40 ms later.
func (s *script) run(at int, id string) {
	s.add(at, id)
	s.started(ms(at+40), 0, id, 1)
}

func (s *script) remove(at int, id string) {
	s.exited(ms(at), id, 0)
	s.execs[id].gone, s.execs[id].answered = ms(at), ms(at).Add(maxReplyLag)
}

// want takes "a!" for proved, and "a b" for candidates.
func (s *script) want(at int, e *entry, ids string, phase execwatch.Phase, started int) {
	s.t.Helper()
	m := s.match(ms(at), e)
	var names []string
	for _, x := range m.candidates {
		names = append(names, x.id)
	}
	got := strings.Join(names, " ")
	if m.proved {
		got += "!"
	}
	gotPhase, gotStart := m.phase(e)
	if got != ids || gotPhase != phase || phase >= execwatch.Running && !gotStart.Equal(ms(started)) {
		s.t.Errorf("at %d: got %q in phase %d since %s, want %q in phase %d since %dms", at, got, gotPhase, gotStart.Sub(epoch), ids, phase, started)
	}
}

func TestGate(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	if !s.gateOpens(ms(1)).Equal(ms(1000)) {
		t.Error("the gate is not held for a second")
	}
	s.want(1, a, "", execwatch.Unseen, 0)
	s.run(2, "a")
	if s.gateOpens(ms(1)).After(ms(2)) {
		t.Error("the claim did not open the gate")
	}
	b := s.send(3)
	s.add(5, "b")
	s.want(1100, a, "a!", execwatch.Running, 42)
	s.want(1100, b, "b!", execwatch.Starting, 0)
	s.exited(ms(1200), "a", 0)
	s.want(1200, a, "a!", execwatch.Exited, 42)
	if a.timeout == b.timeout {
		t.Error("the backstops are not unique")
	}

	s.leave(ms(1300), a, false)
	s.leave(ms(1300), b, true)
	if len(s.entries)+len(s.execs) > 0 {
		t.Errorf("left over: %+v", s.ledger)
	}
}

func TestStrangerOvertakes(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	s.run(1, "stranger")
	s.run(20, "a")
	s.run(500, "later")
	s.want(1100, a, "stranger a", execwatch.Running, 60)
	s.exited(ms(1110), "stranger", 0)
	s.want(1120, a, "stranger a", execwatch.Exited, 60)
	s.remove(1130, "stranger")
	s.want(1400, a, "a", execwatch.Running, 60)
	s.remove(1410, "later")
	s.want(1700, a, "a", execwatch.Running, 60)
	s.exited(ms(1710), "a", 0)
	s.want(1720, a, "a!", execwatch.Exited, 60)
}

func TestInteractiveExecIsRuledOut(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	s.run(1, "shell")
	s.run(2, "a")
	s.execs["shell"].interactive = true
	s.want(1100, a, "a!", execwatch.Running, 42)
}

func TestStrangerIsNotProvedWhileOurReplyIsOnItsWay(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	s.run(1, "a")
	s.run(20, "stranger")
	s.remove(1115, "a")
	s.want(1116, a, "a stranger", execwatch.Exited, 60)
}

func TestFailedCallPassesItsClaimOn(t *testing.T) {
	s := &script{t: t}
	a, b := s.send(0), s.send(1000)
	s.run(1900, "b")
	s.leave(ms(2000), a, true)
	s.want(3100, b, "b", execwatch.Running, 1940)
	s.want(3200, b, "b!", execwatch.Running, 1940)
}

func TestFailedCallsOwnExecIsNotPassedOn(t *testing.T) {
	s := &script{t: t}
	a, b := s.send(0), s.send(1000)
	s.add(1900, "a")
	s.leave(ms(2000), a, true)
	s.want(4000, b, "", execwatch.Unseen, 0)
}

func TestShiftedClaimsAreNotTrustedWhenTheSpareGoes(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	s.run(1, "stranger")
	b := s.send(2)
	s.run(3, "a")
	s.run(4, "b")
	s.remove(1000, "b")
	s.want(1100, a, "stranger a b", execwatch.Exited, 44)
	s.want(1300, a, "stranger a", execwatch.Running, 43)
	s.leave(ms(1310), b, false)
	s.want(2000, a, "stranger a", execwatch.Running, 43)
}

func TestFailedCallHidesAShift(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	s.run(1, "stranger")
	b := s.send(2)
	s.run(3, "a")
	s.leave(ms(50), b, true)
	s.want(1100, a, "stranger a", execwatch.Running, 43)
}

func TestClaimsHoldAgainOnceAStrangerIsLongGone(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	s.run(1, "a")
	s.send(2)
	s.run(3, "b")
	s.run(500, "stranger")
	s.remove(1000, "stranger")
	s.exited(ms(1050), "a", 0)
	s.want(1100, a, "a b", execwatch.Exited, 43)
	s.want(1300, a, "a!", execwatch.Exited, 41)
}

func TestClaimIsNotTrustedWhileTheGateIsNeverEmpty(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	s.run(1, "first")
	for at := 2; at < 1100; at += 20 {
		s.send(at)
		s.run(at+10, ms(at).String())
	}
	if s.match(ms(1100), a).proved || !s.match(ms(1200), a).proved {
		t.Error("want proof only after a quiet spell")
	}
}

func TestGateGivenUp(t *testing.T) {
	s := &script{t: t}
	a, b := s.send(0), s.send(1000)
	s.run(3000, "b")
	s.want(4100, a, "", execwatch.Starting, 0)
	s.run(5000, "a")
	s.want(6100, a, "b a", execwatch.Running, 5040)
	s.want(6100, b, "b a", execwatch.Running, 5040)
}

func TestLateEventIsNotClaimed(t *testing.T) {
	s := &script{t: t}
	a := s.send(1000)
	s.added(ms(1001), ms(10), "old")
	s.want(1002, a, "", execwatch.Unseen, 0)
}

func TestGapDoubtsOnlyWhatIsUnsettled(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	s.run(1, "a")
	b := s.send(500)
	s.run(501, "b")
	s.gap(ms(510))
	if !s.trusts(ms(2000), a) || s.trusts(ms(2000), b) {
		t.Error("want only the older claim trusted")
	}
}

func TestIdleExecGivesWay(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	s.add(1, "abandoned")
	s.run(2, "a")
	s.want(1100, a, "abandoned a", execwatch.Starting, 0)
	s.execs["abandoned"].idle = true
	s.want(1100, a, "a", execwatch.Running, 42)
}

func TestBackstopSettlesAMixedPair(t *testing.T) {
	for _, oursHangs := range []bool{false, true} {
		s := &script{t: t}
		a := s.send(0)
		s.run(1, "held")
		s.run(2, "hung")
		s.exited(ms(50), "held", 0)
		s.want(6000, a, "held hung", execwatch.Exited, 42)
		if oursHangs {
			s.exited(ms(6045), "hung", killedStatus)
			s.want(7000, a, "hung!", execwatch.Running, 42)
		} else {
			s.want(7000, a, "held!", execwatch.Exited, 41)
		}
	}
}

func TestVictimsOfACancel(t *testing.T) {
	s := &script{t: t}
	a := s.send(0)
	exits := []struct {
		id     string
		at     int
		status uint32
	}{{"killed before", 1090, killedStatus}, {"finished", 1101, 0}, {"taken", 1101, killedStatus}, {"victim", 1102, killedStatus}}
	for i, x := range exits {
		s.run(1+i, x.id)
	}
	s.run(600, "later")
	candidates := s.match(ms(1100), a).candidates
	for _, x := range exits {
		s.exited(ms(x.at), x.id, x.status)
	}
	s.exited(ms(1101), "later", killedStatus)
	s.execs["taken"].taken = true
	if got := s.victims(a, candidates, ms(1100)); !slices.Equal(got, []*exec{s.execs["victim"]}) {
		t.Errorf("got %+v", got)
	}
	s.enter(ms(1103), 1)
	if got := s.victims(a, candidates, ms(1100)); len(got) > 0 {
		t.Errorf("another call's timer may have killed %+v", got)
	}
}
