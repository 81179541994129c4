package execsync

import (
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/pods"
	"github.com/criguard/criguard/shim/internal/probes"
	"github.com/criguard/criguard/shim/internal/probestats"
	"github.com/criguard/criguard/timeouts"
)

// every returns the spec of the command that [world.probe] sends.
func every(seconds int32) *corev1.Probe {
	return &corev1.Probe{
		ProbeHandler:   corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"check", "--password=secret"}}},
		TimeoutSeconds: 1, PeriodSeconds: seconds, FailureThreshold: 3,
	}
}

func (w *world) setPod(c corev1.Container, graceEnds *metav1.Time) {
	c.Name = "app"
	w.pod.Store(pods.Summarize(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web", DeletionTimestamp: graceEnds}, Spec: corev1.PodSpec{Containers: []corev1.Container{c}}}))
}

// openCircuit has three other containers time out.
func (w *world) openCircuit() {
	w.script, w.shortCircuit = hangs, config.Circuit{MaxUnhealthy: &config.Quota{Value: 2}, MaxHold: time.Hour}
	for i := range 3 {
		w.send(time.Minute, w.encode(fmt.Sprint(i), 1, "check", "--password=secret"))
	}
}

func TestCircuitHoldsOnlyWhatWouldRestart(t *testing.T) {
	for name, test := range map[string]struct {
		container corev1.Container
		want      codes.Code
	}{
		"liveness":              {corev1.Container{LivenessProbe: every(10)}, codes.Aborted},
		"start-up":              {corev1.Container{StartupProbe: every(10), ReadinessProbe: every(10)}, codes.Aborted},
		"readiness":             {corev1.Container{ReadinessProbe: every(10)}, codes.DeadlineExceeded},
		"either":                {corev1.Container{LivenessProbe: every(10), ReadinessProbe: every(10)}, codes.Aborted},
		"not in the pod's spec": {corev1.Container{}, codes.Aborted},
	} {
		inBubble(t, name, func(w *world) {
			w.setPod(test.container, nil)
			w.openCircuit()
			want(w.t, "code", status.Code(w.probe().err), test.want)
			want(w.t, "open", !w.circuit.Status().Opened.IsZero(), test.want == codes.Aborted)
		})
	}
	inBubble(t, "a shared command, where the timing tells", func(w *world) {
		w.openCircuit()
		w.setPod(corev1.Container{LivenessProbe: every(10), ReadinessProbe: every(4)}, nil)
		w.script = passes
		got := make(chan string, 100)
		for kind, first := range map[string]time.Duration{"liveness": 0, "readiness": time.Second} {
			for at := first; at < 41*time.Second; at += map[string]time.Duration{"liveness": 10 * time.Second, "readiness": 4 * time.Second}[kind] {
				time.AfterFunc(at, func() {
					if a := w.probe(); a.err != nil {
						got <- fmt.Sprint(kind, " ", status.Code(a.err))
					}
				})
			}
		}
		settle(34 * time.Second)
		w.mu.Lock()
		w.script = hangs
		w.mu.Unlock()
		settle(time.Minute)
		want(w.t, "answers", <-got+", "+<-got, "readiness DeadlineExceeded, liveness Aborted")
	})
}

func TestEvents(t *testing.T) {
	for name, test := range map[string]struct {
		act  func(*world)
		want string
	}{
		"a timeout": {func(w *world) { w.probe() }, `ExecProbeTimedOut: liveness probe "check" timed out`},
		"in audit": {func(w *world) {
			w.settings.Mode, w.cri = config.Audit, criAnswers(time.Minute, &runtimeapi.ExecSyncResponse{}, nil)
			w.probe()
		}, "ExecProbeWouldTimeOut: "},
		"by hand":       {func(w *world) { w.send(time.Minute, w.encode("c1", 1, "other")) }, ""},
		"back-pressure": {func(w *world) { leaveStuckStarts(w, maxOpen); w.probe() }, `ExecProbeDelayed: criguard delays the probe "check"`},
		"the circuit":   {(*world).openCircuit, "ProbeShortCircuitOpen: "},
		"a held one":    {(*world).openCircuit, "ExecProbeTimeoutHeld: "},
	} {
		inBubble(t, name, func(w *world) {
			w.script = hangs
			w.setPod(corev1.Container{LivenessProbe: every(10)}, nil)
			test.act(w)
			settle(0)
			got := strings.Join(w.events, "\n")
			if !strings.Contains(got, test.want) || (got == "") != (test.want == "") || strings.ContainsAny(got, "0123456789") || strings.Contains(got, "secret") {
				w.t.Errorf("want %q, with no number or argument, got %q", test.want, got)
			}
		})
	}
}

func TestMissingProgram(t *testing.T) {
	for name, cause := range map[string]string{
		"runc, on PATH": `unable to start container process: exec: "check": executable file not found in $PATH`,
		"runc, a path":  `unable to start container process: exec: "/check": stat /check: no such file or directory`,
		"crun":          "executable file `check` not found in $PATH: No such file or directory",
	} {
		inBubble(t, name, func(w *world) {
			w.settings.FailAfterErrors = 1
			broken := script{starts: never, exits: never, done: ms, err: status.Error(codes.Unknown, cause)}
			w.script = broken
			w.probe().wantCode(codes.Unknown)
			want(w.t, "missing", w.probes.Probes()[0].Missing, true)
			time.Sleep(time.Second)
			w.script = passes
			w.hook()
			w.send(time.Minute, w.encode("c2", 1, "check"))
			w.script = broken
			want(w.t, "in the error", w.probe().wantTimeout(timeouts.CannotRun).detail().GetProgramMissing(), true)

			// Only an exit status takes the cause into the pod's events.
			w.setPod(corev1.Container{}, nil)
			want(w.t, "for kubelet", w.probe().wantOutput("").GetExitCode(), notFoundStatus)
			w.script = passes
			w.probe()
			want(w.t, "missing after a run", w.probes.Probes()[0].Missing, false)
		})
	}
}

func TestPostStartHookOfADeletedPod(t *testing.T) {
	for name, test := range map[string]struct {
		hook    string
		mode    config.Mode
		ceiling time.Duration
		ends    bool
	}{
		"ends with the grace period": {"hook", config.Enforce, 0, true},
		"before its ceiling":         {"hook", config.Enforce, 30 * time.Minute, true},
		"not in audit":               {"hook", config.Audit, 0, false},
		"not another command":        {"other", config.Enforce, 0, false},
	} {
		inBubble(t, name, func(w *world) {
			w.script, w.cri, w.settings.Mode, w.settings.HookTimeout = hangs, criAnswers(never, nil, nil), test.mode, test.ceiling
			c := corev1.Container{Lifecycle: &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{test.hook}}}}}
			w.setPod(c, nil)
			time.AfterFunc(10*time.Minute, func() { w.setPod(c, &metav1.Time{Time: time.Now().Add(30 * time.Second)}) })
			if a := w.hook(); test.ends {
				a.wantCode(codes.Aborted).after(10*time.Minute + 30*time.Second)
			} else {
				a.wantCode(codes.DeadlineExceeded)
			}
		})
	}
}

func TestForecastWhileTheProbeStillHangs(t *testing.T) {
	inBubble(t, "in audit", func(w *world) {
		w.setPod(corev1.Container{LivenessProbe: every(10)}, nil)
		w.settings.Mode, w.script, w.cri = config.Audit, script{starts: 500 * ms, exits: 1500 * ms}, criAnswers(never, nil, nil)
		for after, verdict := range map[time.Duration]probestats.Verdict{21 * time.Second: probestats.NoChange, 22 * time.Second: probestats.WouldRestart} {
			time.AfterFunc(after, func() { want(w.t, fmt.Sprint("after ", after), w.probes.Probes()[0].Forecasts[0].Verdict, verdict) })
		}
		w.probe()
	})
}

func TestStoredRecord(t *testing.T) {
	inBubble(t, "is taken up whole, without arguments", func(w *world) {
		t := w.t
		w.boot(true)
		w.setPod(corev1.Container{LivenessProbe: every(10)}, nil)
		w.probe()
		w.openCircuit()
		data, err := w.probes.Store()
		for _, seamless := range []bool{true, false} {
			next := newWorld(t)
			next.shortCircuit = w.shortCircuit
			if err != nil || next.probes.Restore(data, seamless) != nil {
				t.Fatal(err)
			}
			history, _ := next.probes.History().After(0)
			want(t, "timeouts", len(history), 3)
			want(t, "an argument is stored", strings.Contains(fmt.Sprint(string(data), history[0].Err.Detail), "secret"), false)
			want(t, "the circuit is open", !next.circuit.Status().Opened.IsZero(), seamless)
			for i, p := range next.probes.Probes() {
				want(t, "the same", reflect.DeepEqual(p.Summary, w.probes.Probes()[i].Summary) && p.Workload == "Pod/web", true)
			}
			// The view has yet to list the pods.
			next.probe().wantOutput("ok")
			want(t, "after another run", fmt.Sprint(len(next.probes.Probes()), next.probes.Probes()[3].Workload), "4Pod/web")
		}
	})
	inBubble(t, "is bounded", func(w *world) {
		for i := range 100 {
			w.send(time.Minute, w.encode(fmt.Sprint(i, strings.Repeat("x", 30_000)), 1, "check"))
		}
		data, err := w.probes.Store()
		if err != nil || len(data) > probes.MaxStored || !strings.Contains(string(data), `"containerID":"99x`) || strings.Contains(string(data), `"containerID":"0x`) {
			w.t.Errorf("want the latest probes in at most %d bytes, got %d (%v)", probes.MaxStored, len(data), err)
		}
	})
	inBubble(t, "of version 1 stays readable", func(w *world) {
		data, err := os.ReadFile("../probes/testdata/record.v1.json")
		if err != nil || w.probes.Restore(data, true) != nil {
			w.t.Fatal(err)
		}
		w.setPod(corev1.Container{LivenessProbe: every(10)}, nil)
		w.probe()
		history, _ := w.probes.History().After(0)
		p := w.probes.Probes()[0]
		want(w.t, "the probe", fmt.Sprint(len(w.probes.Probes()), p.Runs, p.Timeouts, p.EnforcedInARow, p.Forecasts), "1 3 1 6 [{{liveness 10s 3} would_restart false}]")
		want(w.t, "the timeout", history[0].Err.Summary(), `liveness probe "check" timed out`)
	})
}

func FuzzRestore(f *testing.F) {
	data, err := os.ReadFile("../probes/testdata/record.v1.json")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(data)
	f.Fuzz(func(t *testing.T, data []byte) {
		w := newWorld(t)
		if w.probes.Restore(data, true) != nil {
			return
		}
		w.probes.Probes()
		w.circuit.Status()
		if _, err := w.probes.Store(); err != nil {
			t.Error(err)
		}
	})
}

func TestRecordingDelaysNoAnswer(t *testing.T) {
	inBubble(t, "an event that blocks", func(w *world) {
		w.script, w.eventsBlock = hangs, make(chan struct{})
		defer close(w.eventsBlock)
		w.setPod(corev1.Container{LivenessProbe: every(10)}, nil)
		for range 2 {
			w.probe().wantTimeout(timeouts.RanTooLong).after(1550 * ms)
		}
	})
}
