package resident

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/moby/sys/mountinfo"

	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/index"
)

func TestWhoCanNeverHaveARunner(t *testing.T) {
	const usual = `{"apparmorProfile": "cri-containerd.apparmor.d", "capabilities": {"bounding": ["CAP_SYS_PTRACE"]}}`
	seen := &index.Host{}
	for want, containers := range map[Refusal][]index.Container{
		"":        {{Host: seen, OwnDev: true, ProcessSpec: []byte(usual)}},
		Unseen:    {{OwnDev: true, ProcessSpec: []byte(usual)}, {Host: seen, OwnDev: true}},
		DevVolume: {{Host: seen, ProcessSpec: []byte(usual)}},
		Privileged: {
			{Host: seen, OwnDev: true, ProcessSpec: []byte(`{"capabilities": {"bounding": ["CAP_SYS_ADMIN"]}}`)},
			{Host: seen, OwnDev: true, ProcessSpec: []byte(`{"capabilities": {"bounding": ["CAP_DAC_READ_SEARCH"]}}`)},
		},
		Confined: {
			{Host: seen, OwnDev: true, ProcessSpec: []byte(`{"apparmorProfile": "own"}`)},
			{Host: seen, OwnDev: true, ProcessSpec: []byte(`{"selinuxLabel": "system_u:system_r:container_t:s0"}`)},
			{Host: seen, OwnDev: true, ProcessSpec: []byte(usual), OwnSeccomp: true},
		},
	} {
		for _, c := range containers {
			if _, got := inspect(&c); got != want {
				t.Errorf("%s: want %q, got %q", c.ProcessSpec, string(want), string(got))
			}
		}
	}
}

func TestARunnerTakesASmallShareOfEachLimit(t *testing.T) {
	for _, test := range []struct {
		pids, memory, used string
		want               Refusal
	}{
		{"max", "max", "9000", ""},
		{"256", "67108864", "224", ""},
		{"255", "max", "1", TightLimits},
		{"max", "67108863", "1", TightLimits},
		{"256", "max", "225", FewPIDs},
	} {
		dir := t.TempDir()
		for file, text := range map[string]string{"pids.max": test.pids, "memory.max": test.memory, "pids.current": test.used} {
			if err := os.WriteFile(filepath.Join(dir, file), []byte(text+"\n"), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		meter := cgroup.Mounts{&mountinfo.Info{Root: "/", Mountpoint: dir, FSType: "cgroup2"}}.Meter("/")
		for _, host := range []*index.Host{{Meter: meter}, {PodMeter: meter}} {
			if got := checkLimits(&index.Container{Host: host}, startRoom); got != test.want {
				t.Errorf("%+v: got %q", test, string(got))
			}
		}
	}
}
