package cgroup

import (
	"testing"

	"github.com/moby/sys/mountinfo"
)

func TestLayout(t *testing.T) {
	var (
		memory  = &mountinfo.Info{FSType: "cgroup", VFSOptions: "rw,memory"}
		named   = &mountinfo.Info{FSType: "cgroup", VFSOptions: "rw,name=systemd"}
		unified = &mountinfo.Info{FSType: "cgroup2", VFSOptions: "rw"}
	)
	for want, mounts := range map[Layout]Mounts{Unmounted: {named}, V1: {named, memory}, Hybrid: {memory, unified}, V2: {named, unified}} {
		if got := mounts.Layout(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
