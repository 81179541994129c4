package cgroup

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/prometheus/procfs"
)

func TestWidenOnV2(t *testing.T) {
	top := t.TempDir()
	for dir, pids := range map[string]string{"pods/a/app": "7\n", "pods/b/debug": "42\n", "pods/b/sidecar": "8\n", "other/c/far": "9\n"} {
		dir = filepath.Join(top, dir)
		if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(pids), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	// The pod has its own group mounted too.
	narrow := Mounts{{FSType: "cgroup2", Root: "/../../..", Mountpoint: top}, {FSType: "cgroup2", Root: "/", Mountpoint: "/sys/fs/cgroup"}}
	wide := narrow.Widen(42, []procfs.Cgroup{{Path: "/"}})
	for path, want := range map[string]string{
		"/../../a/app": "pods/a/app", "/../sidecar": "pods/b/sidecar", "/../../../other/c/far": "other/c/far", "/": "pods/b/debug",
	} {
		id, of := filepath.Base(want), []procfs.Cgroup{{Path: path}}
		if got, _ := wide.Container(id, of); string(got) != filepath.Join(top, want) {
			t.Errorf("%s: got %q, want %s", path, got, want)
		}
		if _, found := narrow.Container(id, of); found != (id == "far") {
			t.Errorf("%s without Widen: found is %t", path, found)
		}
	}
	if got, found := wide.Container("app", []procfs.Cgroup{{Path: "/"}}); found {
		t.Errorf("a process of ours passes for another container's, in %s", got)
	}
}
