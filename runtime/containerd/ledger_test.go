package containerd

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/criguard/criguard/runtime/execwatch"
)

// simulation plays a busy container, a millisecond at a time.
type simulation struct {
	ledger
	random *rand.Rand
	now    int
	agenda map[int][]func()
	queued int
	// own is the truth: each call's exec.
	own map[*entry]string
	ids int
}

func (s *simulation) after(least, most int, do func()) {
	at := s.now + least + s.random.IntN(most-least+1)
	s.agenda[at] = append(s.agenda[at], do)
}

// launch runs an exec, which is added within 60 ms, and calls done when its call returns.
func (s *simulation) launch(done func()) string {
	s.ids++
	id := fmt.Sprint(s.ids)
	s.after(1, 60, func() {
		s.added(ms(s.now), ms(s.now), id)
		s.after(20, 80, func() {
			s.started(ms(s.now), 0, id, 1)
			s.after(1, 3000, func() {
				x := s.execs[id]
				s.exited(ms(s.now), id, 0)
				s.after(1, 20, func() {
					if x != nil {
						x.gone, x.answered = ms(s.now), ms(s.now).Add(maxReplyLag)
					}
					s.after(1, 20, done)
				})
			})
		})
	})
	return id
}

func (s *simulation) forward() {
	e := s.enter(ms(s.now), execwatch.Request{Timeout: 1, Guarded: true}.Forwarded(s.hasTimeout))
	if s.random.IntN(20) == 0 {
		s.after(1, 60, func() { s.leave(ms(s.now), e, true) })
		return
	}
	s.own[e] = s.launch(func() { s.leave(ms(s.now), e, false) })
}

// TestSimulatedContainer checks that a proof is never wrong, and that a call
// in doubt is always timed by its own exec among others.
func TestSimulatedContainer(t *testing.T) {
	var proved, doubted, wrongClaims int
	for seed := range uint64(40) {
		s := &simulation{random: rand.New(rand.NewPCG(seed, 0)), agenda: map[int][]func(){}, own: map[*entry]string{}}
		for s.now = 0; s.now < 30_000; s.now++ {
			for _, do := range s.agenda[s.now] {
				do()
			}
			if s.now < 25_000 && s.random.IntN(300) == 0 {
				s.queued += 1 + s.random.IntN(3)
			}
			if s.now < 25_000 && s.random.IntN(200*int(1+seed%8)) == 0 {
				s.launch(func() {})
			}
			if s.queued > 0 && len(s.waiting) == 0 {
				s.queued--
				s.forward()
			}
			for _, e := range s.entries {
				age := ms(s.now).Sub(e.forwarded).Milliseconds()
				own := s.execs[s.own[e]]
				if age < 1000 || age%20 != 0 {
					continue
				}
				m := s.match(ms(s.now), e)
				_, started := m.phase(e)
				if m.proved && m.candidates[0] != own || started.Before(own.started) {
					t.Fatalf("seed %d at %d: exec %s got %+v", seed, s.now, own.id, m)
				}
				if e.claim != own {
					wrongClaims++
				}
				if m.proved {
					proved++
				} else {
					doubted++
				}
			}
		}
		if len(s.entries)+len(s.execs) > 0 {
			t.Fatalf("seed %d: %d calls and %d execs left over", seed, len(s.entries), len(s.execs))
		}
	}
	t.Logf("%d proved, %d in doubt, %d with a wrong claim", proved, doubted, wrongClaims)
	if min(proved, doubted, wrongClaims) < 1000 {
		t.Error("the simulation does not reach every case")
	}
}
