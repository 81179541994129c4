package cgroup

import (
	"testing"
	"time"

	"github.com/prometheus/procfs"
)

func TestThrottledFromTheProcessUpToThePod(t *testing.T) {
	root := writeTree(t, map[string]string{
		"pods/cpu.stat":                          "throttled_usec 9000000",
		"pods/p1/cpu.stat":                       "nr_throttled 7\nthrottled_usec 1000",
		"pods/p1/crio-c0ffee/cpu.stat":           "usage_usec 5",
		"pods/p1/crio-c0ffee/container/cpu.stat": "throttled_time 2000000",
	})
	mounts := Mounts{{Mountpoint: root, FSType: "cgroup2", Root: "/"}}
	quotas := mounts.Quotas("c0ffee", []procfs.Cgroup{{Path: "/pods/p1/crio-c0ffee/container"}})
	if got := quotas.Throttled(); got == nil || *got != 3*time.Millisecond {
		t.Errorf("got %v from %q", got, quotas)
	}
	if got := quotas[1:2].Throttled(); got != nil {
		t.Errorf("a missing reading came out as %s", got)
	}
}
