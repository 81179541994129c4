package cgroup

import (
	"testing"

	"github.com/prometheus/procfs"
)

func TestContainer(t *testing.T) {
	v2 := Mounts{{Mountpoint: "/sys/fs/cgroup", FSType: "cgroup2", Root: "/"}}
	hybrid := Mounts{
		{Mountpoint: "/sys/fs/cgroup/unified", FSType: "cgroup2", Root: "/"},
		{Mountpoint: "/sys/fs/cgroup/pids", FSType: "cgroup", Root: "/", VFSOptions: "rw,pids"},
	}
	bound := Mounts{{Mountpoint: "/sys/fs/cgroup/pids", FSType: "cgroup", Root: "/docker/n", VFSOptions: "rw,pids"}}
	above := Mounts{{Mountpoint: "/host", FSType: "cgroup2", Root: "/../.."}}
	unified := func(path string) []procfs.Cgroup { return []procfs.Cgroup{{Path: path}} }
	pids := func(path string) []procfs.Cgroup {
		return append(unified(path), procfs.Cgroup{HierarchyID: 3, Controllers: []string{"pids"}, Path: path})
	}
	for name, test := range map[string]struct {
		mounts Mounts
		of     []procfs.Cgroup
		want   Group
	}{
		"cgroupfs":                   {v2, unified("/kubepods/pod1/c0ffee"), "/sys/fs/cgroup/kubepods/pod1/c0ffee"},
		"systemd, with a subgroup":   {v2, unified("/k.slice/crio-c0ffee.scope/container"), "/sys/fs/cgroup/k.slice/crio-c0ffee.scope"},
		"hybrid":                     {hybrid, pids("/pods/c0ffee"), "/sys/fs/cgroup/pids/pods/c0ffee"},
		"a subtree is mounted":       {bound, pids("/docker/n/pods/c0ffee"), "/sys/fs/cgroup/pids/pods/c0ffee"},
		"outside the mounted part":   {bound, pids("/docker/next/c0ffee"), ""},
		"mounted above our cgroupns": {above, unified("/../../pods/c0ffee"), "/host/pods/c0ffee"},
		"above what is mounted":      {v2, unified("/../pods/c0ffee"), ""},
		"a sandbox":                  {v2, unified("/kubepods/pod1/kata_5a4db0"), ""},
	} {
		if got, ok := test.mounts.Container("c0ffee", test.of); got != test.want || ok != (test.want != "") {
			t.Errorf("%s: got %q, %t", name, got, ok)
		}
	}
}
