package containerd

import (
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/proc"
)

func TestWhichProcessIsAPodsShim(t *testing.T) {
	for command, want := range map[string]bool{
		"/usr/bin/containerd-shim-runc-v2 -namespace k8s.io -id pod -address /run/c.sock":        true,
		"/usr/bin/containerd-shim-runc-v2 -namespace k8s.io -id other -address /run/c.sock":      false,
		"/usr/bin/containerd-shim-runc-v2 -namespace moby -id pod -address /run/c.sock":          false,
		"/usr/bin/containerd-shim-runc-v2 -namespace k8s.io -id pod -address /run/c.sock delete": false,
		"/usr/bin/containerd-shim-kata-v2 -namespace k8s.io -id pod -address /run/c.sock":        false,
		"containerd-shim-runc-v2 -namespace k8s.io -id":                                          false,
		"": false,
	} {
		if got := servesPod(strings.Fields(command), "pod"); got != want {
			t.Errorf("%q: got %t", command, got)
		}
	}
}

func TestWhichShimIsStarved(t *testing.T) {
	before := proc.Activity{CPU: time.Second, MajorFaults: 5}
	for name, test := range map[string]struct {
		now  proc.Activity
		want bool
	}{
		"stopped or deadlocked": {before, false},
		"waits for a CPU":       {proc.Activity{Runnable: true, CPU: 1010 * time.Millisecond, MajorFaults: 5}, true},
		"spins":                 {proc.Activity{Runnable: true, CPU: 2 * time.Second, MajorFaults: 5}, false},
		"pages in":              {proc.Activity{CPU: time.Second, MajorFaults: 6}, true},
	} {
		if got := starved(before, test.now); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestWhichChildIsABystander(t *testing.T) {
	in := func(path string) []procfs.Cgroup { return []procfs.Cgroup{{Path: "/"}, {Path: path}} }
	for path, want := range map[string]bool{
		"/system.slice/containerd.service": false,
		"/":                                false,
		"/kubepods/pod1/aaaa":              false,
		"/kubepods.slice/cri-containerd-bbbb.scope": false,
		"/kubepods/pod2/cccc":                       true,
	} {
		if got := isBystander(in(path), in("/system.slice/containerd.service"), []string{"aaaa", "bbbb"}); got != want {
			t.Errorf("%s: got %t", path, got)
		}
	}
}

func TestStopSignals(t *testing.T) {
	for metadata, want := range map[string]unix.Signal{
		`{}`:                            unix.SIGTERM,
		`{"StopSignal": "SIGQUIT"}`:     unix.SIGQUIT,
		`{"StopSignal": "winch"}`:       unix.SIGWINCH,
		`{"StopSignal": "2"}`:           unix.SIGINT,
		`{"StopSignal": "SIGRTMIN+3"}`:  37,
		`{"StopSignal": "SIGRTMAX+3"}`:  0,
		`{"StopSignal": "SIGRTMIN+99"}`: 0,
		`{"StopSignal": "-1"}`:          0,
		`{"StopSignal": "SIGQUIT", "Config": {"stop_signal": 23}}`: unix.SIGTERM,
		`{"Config": {"stop_signal": 64}}`:                          63,
		`{"Config": {"stop_signal": 999}}`:                         0,
		`{}, "Version": "v2"`:                                      0,
	} {
		if got, err := stopSignalIn([]byte(`{"Version": "v1", "Metadata": ` + metadata + `}`)); got != want || (err == nil) != (want != 0) {
			t.Errorf("%s: got %d, %v", metadata, got, err)
		}
	}
	if _, err := stopSignalIn(nil); err == nil {
		t.Error("a container with no metadata has no known stop signal")
	}
}
