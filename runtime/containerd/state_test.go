package containerd

import (
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/process"
)

// The next release must read the names that this one leaves.
func TestStateFormat(t *testing.T) {
	want := state{"c1", 8 * time.Second, process.Checkpoint{NotBefore: 100, Key: "000000000000002aff", Leader: 7, Started: 104}}
	if got, ok := parseState("v1,c1,000000000000002aff,8000000000,100,7,104"); !ok || got != want || got.tag() != 1<<52+0x2a {
		t.Errorf("got %+v, %t, tag %d", got, ok, got.tag())
	}
	longest := newState(strings.Repeat("f", 64), process.MaxTimeout*time.Second)
	longest.Leader, longest.Started = 1<<22, 1<<40
	if name := longest.name(); len(name) > unix.NAME_MAX {
		t.Errorf("a name of %d bytes", len(name))
	}
}

func FuzzParseState(f *testing.F) {
	f.Add(newState("c1", time.Second).name())
	f.Add("v1,,,,,,")
	f.Fuzz(func(t *testing.T, name string) {
		if s, ok := parseState(name); ok && (s.name() != name || s.tag() == 0) {
			t.Errorf("got %+v", s)
		}
	})
}
