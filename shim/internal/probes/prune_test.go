package probes

import (
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/probestats"
)

// noContainers is an index that has forgotten them all.
type noContainers struct{}

func (noContainers) Remember(string)  {}
func (noContainers) Has(string) bool  { return false }
func (noContainers) Runs(string) bool { return false }

// audit records one run of a liveness probe with a threshold of 2, which enforcement would have failed after a second.
func audit(r *Recorder, name string, length time.Duration) {
	c := &index.Container{ID: name, Name: name, Pod: index.Pod{Namespace: "shop", Name: name}}
	call := Call{Container: c, Mode: config.Audit, Kind: config.Probe, Arrived: time.Now(), Asked: time.Second, Timeout: time.Second, Key: 1}
	r.container(c).probe(call).record.Expect([]probestats.Spec{{Kind: probestats.Liveness, Period: time.Second, Threshold: 2}})
	e, _ := r.Arrive(call, []string{"check"})
	time.Sleep(length)
	r.Record(Outcome{Exec: e, Run: probestats.Run{
		Answered: time.Now(), Ran: &probestats.Span{Length: length},
		Result: probestats.Passed, Enforced: probestats.TimedOut, Due: call.Arrived.Add(time.Second),
	}})
}

func TestAVerdictOutlastsItsPodByFifteenMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := New(Options{Containers: noContainers{}, Log: zap.NewNop()})
		audit(r, "stalls", time.Minute)
		audit(r, "slow", 1100*time.Millisecond)
		r.Prune()
		time.Sleep(15*time.Minute - time.Second)
		r.Prune()
		departed := r.Departed()
		if len(departed) != 1 || departed[0].Container.Name != "stalls" || departed[0].Forecasts[0].Verdict != probestats.WouldRestart {
			t.Errorf("want the one verdict of a change, got %+v", departed)
		}
		if listed, counted := len(r.Probes()), len(r.Totals().Results); listed != 0 || counted != 2 {
			t.Errorf("%d probes are listed, and the runs of %d are counted; want 0 and 2", listed, counted)
		}

		time.Sleep(time.Second)
		r.Prune()
		if left := len(r.Departed()) + len(r.Totals().Results); left != 0 {
			t.Errorf("%d series are left", left)
		}
	})
}
