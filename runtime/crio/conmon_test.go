package crio

import (
	"strings"
	"testing"
)

func FuzzParseArgs(f *testing.F) {
	f.Add("k8s_app", "-s")
	f.Add("-T", "-c")
	f.Add("-e", "")
	f.Fuzz(func(t *testing.T, name, tail string) {
		// The container's name is the one value that a pod chooses.
		args := []string{"conmon", "-c", "id", "-n", name, "-p", "/tmp/pid", "-T", "6"}
		if got, want := parseArgs(args), (arguments{container: "id", pidFile: "/tmp/pid", timeout: "6"}); got != want {
			t.Errorf("got %+v", got)
		}
		if !parseArgs(append(append(args, "-e"), strings.Fields(tail)...)).exec {
			t.Error("-e was missed")
		}
	})
}
