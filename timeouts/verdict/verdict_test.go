package verdict

import (
	"math/rand/v2"
	"testing"
	"time"
)

var epoch = time.Unix(1_000_000, 0)

func at(seconds float64) time.Time {
	return epoch.Add(time.Duration(seconds * float64(time.Second)))
}

// play follows the steps for a command that starts and exits at the given
// times, and returns the first action that is not a wait.
func play(l Limits, starts, exits time.Time, skip Action) (Action, time.Time) {
	now := l.FirstLook()
	for now.Before(at(1000)) {
		phase := NotStarted
		if !now.Before(exits) {
			phase = Exited
		} else if !now.Before(starts) {
			phase = Running
		}
		step := l.Next(now, phase, starts)
		if step.Action != Wait && step.Action != skip {
			return step.Action, now
		}
		if !step.Again.After(now) {
			panic("the next look is not in the future")
		}
		now = step.Again
	}
	return Wait, now
}

func TestVerdicts(t *testing.T) {
	never := at(1e6)
	kubelet := Limits{Arrived: epoch, Timeout: time.Second, CallerDeadline: at(121)}
	crictl := Limits{Arrived: epoch, Timeout: time.Second, CallerDeadline: at(3)}
	allowed := kubelet
	allowed.Allowance = new(2 * time.Second)
	for name, test := range map[string]struct {
		limits        Limits
		starts, exits time.Time
		skip, want    Action
		when          time.Time
	}{
		"hangs":                       {kubelet, at(0.5), never, Wait, Kill, at(1.55)},
		"hangs after a slow start":    {kubelet, at(10), never, Wait, Kill, at(11.05)},
		"starts within the allowance": {allowed, at(2.5), never, Wait, Kill, at(3.55)},
		"exits and is held":           {kubelet, at(0.5), at(0.75), Wait, Release, at(1.55)},
		"held for good":               {kubelet, at(0.5), at(0.75), Release, NoReply, at(120.75)},
		"held past the allowance":     {allowed, at(0.5), at(0.75), Release, NoReply, at(4.5)},
		"never starts, kubelet":       {kubelet, never, never, Wait, NeverStarted, at(120.75)},
		"never starts, crictl":        {crictl, never, never, Wait, NeverStarted, at(2.85)},
		"never starts, allowance":     {allowed, never, never, Wait, NeverStarted, at(3)},
	} {
		got, when := play(test.limits, test.starts, test.exits, test.skip)
		if got != test.want || when.Sub(test.when).Abs() > time.Microsecond {
			t.Errorf("%s: action %d at %s, want %d at %s", name, got, when.Sub(epoch), test.want, test.when.Sub(epoch))
		}
	}
	if got, _ := play(Limits{Arrived: epoch, Timeout: time.Second}, never, never, Wait); got != Wait {
		t.Errorf("with no limit on the start: action %d", got)
	}
}

func TestWithin(t *testing.T) {
	l := Limits{Arrived: epoch, Timeout: 8 * time.Second, CallerDeadline: at(10)}
	if early, late := l.Within(at(8), time.Second), l.Within(at(9.5), time.Second); early != time.Second || late != time.Second/4 {
		t.Errorf("got %s and %s", early, late)
	}
}

func TestKillComesExactlyAtTheDeadline(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		l := Limits{Arrived: epoch, Timeout: time.Duration(1+random.IntN(30)) * time.Second}
		l.CallerDeadline = epoch.Add(l.Timeout + 2*time.Minute)
		starts := at(100 * random.Float64())
		if got, when := play(l, starts, at(1e6), Wait); got != Kill || when.Sub(starts) != l.Timeout+Grace {
			t.Fatalf("timeout %s, start at %s: action %d after %s", l.Timeout, starts.Sub(epoch), got, when.Sub(starts))
		}
	}
}
