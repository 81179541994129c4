package execsync

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/moby/sys/mountinfo"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/timeouts"
)

var refused = script{starts: never, exits: never, done: ms, err: status.Error(codes.Unknown, "OCI runtime exec failed: no space left on device")}

// seeHost makes the test's own process the main one of every container, in a freezer that is a file.
func (w *world) seeHost() (freeze func(state string)) {
	w.t.Helper()
	self, err := proc.Read(os.Getpid())
	if err != nil {
		w.t.Fatal(err)
	}
	dir := w.t.TempDir()
	mounts := cgroup.Mounts{&mountinfo.Info{Root: "/", Mountpoint: dir, FSType: "cgroup", VFSOptions: "freezer"}}
	w.host = &index.Host{Init: self.PID, InitStart: self.Start, Freezer: mounts.Freezer("/")}
	return func(state string) {
		if err := os.WriteFile(filepath.Join(dir, "freezer.state"), []byte(state), 0o600); err != nil {
			w.t.Error(err)
		}
	}
}

func (a answer) wantCannotRun(why string) answer {
	a.t.Helper()
	if a.GetExitCode() != cannotRunStatus || !strings.Contains(string(a.GetStderr()), why) {
		a.t.Fatalf("want a failure that says %q, got %v, %v", why, a.ExecSyncResponse, a.err)
	}
	return a
}

func TestADeadContainerFailsItsProbesWhateverTheError(t *testing.T) {
	inBubble(t, "", func(w *world) {
		w.script = refused
		w.seeHost()
		for range 2 {
			w.probe().wantCode(codes.Unknown)
			settle(exitLag)
		}
		// Another process has its pid now.
		w.host.InitStart++
		w.probe().wantCode(codes.Unknown)
		settle(exitLag)
		w.probe().wantTimeout(timeouts.CannotRun)
		// The runtime has noticed.
		w.removed = true
		w.probe().wantCode(codes.Unknown)
	})
}

func TestAFrozenContainer(t *testing.T) {
	paused := criAnswers(ms, nil, status.Error(codes.Unknown, "cannot exec in a paused container"))
	readiness := corev1.Container{ReadinessProbe: every(10)}
	inBubble(t, "goes unready after 10 s, and is ready once it is thawed", func(w *world) {
		freeze := w.seeHost()
		freeze("FROZEN")
		w.setPod(readiness, nil)
		w.probe().wantCannotRun("frozen").after(longestFreeze)
		w.probe().wantCannotRun("frozen").after(0)
		freeze("THAWED")
		w.probe().wantOutput("ok")

		// A brief freeze counts from its own beginning, and does not use up the timeout.
		freeze("FREEZING")
		time.AfterFunc(longestFreeze-time.Second-ms, func() { freeze("THAWED") })
		w.probe().wantOutput("ok")
	})
	for name, arrange := range map[string]func(*world){
		"liveness":            func(w *world) { w.setPod(corev1.Container{LivenessProbe: every(10)}, nil) },
		"either kind":         func(w *world) { w.setPod(corev1.Container{LivenessProbe: every(10), ReadinessProbe: every(10)}, nil) },
		"with no pod watch":   func(*world) {},
		"during a checkpoint": func(w *world) { w.setPod(readiness, nil); w.checkpointing = true },
		"in mode audit":       func(w *world) { w.setPod(readiness, nil); w.settings.Mode = config.Audit },
	} {
		inBubble(t, "is left to the runtime: "+name, func(w *world) {
			w.seeHost()("FROZEN")
			w.cri = paused
			arrange(w)
			for range 3 {
				w.probe().wantCode(codes.Unknown).after(ms)
				settle(longestFreeze)
			}
			wouldFail := map[config.Mode]uint64{config.Audit: 2}[w.settings.Mode]
			want(w.t, "timeouts", w.probes.Probes()[0].Timeouts, wouldFail)
			want(w.t, "pods that blame the node", len(w.probes.Unprobed(time.Second)), 0)
		})
	}
}

func TestAFreezeUnderAProbeInFlight(t *testing.T) {
	for name, s := range map[string]script{"before its start": stuck, "while it runs": hangs} {
		probe := func(w *world, container corev1.Container) answer {
			freeze := w.seeHost()
			w.setPod(container, nil)
			w.script = s
			time.AfterFunc(500*ms, func() { freeze("FROZEN") })
			defer synctest.Wait()
			return w.probe()
		}
		inBubble(t, "does not fail a liveness probe "+name, func(w *world) {
			probe(w, corev1.Container{LivenessProbe: every(10)}).wantCode(codes.Unavailable)
			want(w.t, "timeouts", w.probes.Probes()[0].Timeouts, 0)
		})
		inBubble(t, "fails a readiness probe "+name, func(w *world) {
			probe(w, corev1.Container{ReadinessProbe: every(10)})
			want(w.t, "timeouts", w.probes.Probes()[0].Timeouts, 1)
		})
	}
}

func TestProbesThatOnlyError(t *testing.T) {
	inBubble(t, "", func(w *world) {
		const lease = 40 * time.Second
		round := func(s script, pod, command string) {
			w.script = s
			w.send(time.Minute, w.encode(pod, 1, command))
		}
		missing := refused
		missing.err = status.Error(codes.Unknown, `exec: "check": executable file not found in $PATH`)
		for range 5 {
			want(w.t, "too early", len(w.probes.Unprobed(lease)), 0)
			round(refused, "all", "check")
			round(refused, "some", "check")
			round(passes, "some", "other")
			round(missing, "typo", "check")
			settle(lease / 4)
		}
		want(w.t, "pods", strings.Join(w.probes.Unprobed(lease), " "), "shop/pod-all")
		want(w.t, "message", w.probes.Probes()[0].Erroring.Message, status.Convert(refused.err).Message())
		round(passes, "all", "check")
		settle(ms)
		want(w.t, "after a run", len(w.probes.Unprobed(0)), 1)
	})
}

func TestARestartIsKnownOverAnUpgrade(t *testing.T) {
	for name, c := range map[string]corev1.Container{"liveness": {LivenessProbe: every(10)}, "readiness": {ReadinessProbe: every(10)}} {
		inBubble(t, name, func(w *world) {
			w.setPod(c, nil)
			w.script = hangs
			for range 3 {
				want(w.t, "before the threshold", w.probes.Restarting("c1"), false)
				w.probe()
				settle(9 * time.Second)
			}
			stored, err := w.probes.Store()
			w.shutDown()
			w.boot(false)
			if err := errors.Join(err, w.probes.Restore(stored, true)); err != nil {
				w.t.Fatal(err)
			}
			want(w.t, "restarting", w.probes.Restarting("c1"), name == "liveness")
		})
	}
}
