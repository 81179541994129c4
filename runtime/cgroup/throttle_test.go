package cgroup

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/prometheus/procfs"
)

func TestThrottledFromTheProcessUpToThePod(t *testing.T) {
	root := t.TempDir()
	for dir, stat := range map[string]string{
		"pods":                          "throttled_usec 9000000\n",
		"pods/p1":                       "nr_throttled 7\nthrottled_usec 1000\n",
		"pods/p1/crio-c0ffee":           "usage_usec 5\n",
		"pods/p1/crio-c0ffee/container": "throttled_time 2000000\n",
	} {
		if err := os.MkdirAll(filepath.Join(root, dir), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(filepath.Join(root, dir, "cpu.stat"), []byte(stat), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	mounts := Mounts{{Mountpoint: root, FSType: "cgroup2", Root: "/"}}
	quotas := mounts.Quotas("c0ffee", []procfs.Cgroup{{Path: "/pods/p1/crio-c0ffee/container"}})
	if got := quotas.Throttled(); got == nil || *got != 3*time.Millisecond {
		t.Errorf("got %v from %q", got, quotas)
	}
	if got := quotas[1:2].Throttled(); got != nil {
		t.Errorf("a missing reading came out as %s", got)
	}
}
