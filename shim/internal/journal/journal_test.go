package journal

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap/zaptest"

	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/process"
)

var (
	id      = strings.Repeat("f", 64)
	longest = Content{Time: 1 << 40, Container: id, Checkpoint: process.Checkpoint{NotBefore: 1 << 40, Key: id, Leader: 1 << 22, Started: 1 << 40}}
)

// run returns a journal whose author has gone: it has our pid, but not our start time.
func run(t *testing.T, dir string, start proc.Ticks) *Journal {
	t.Helper()
	j := New(Options{Dir: dir, Log: zaptest.NewLogger(t), Problem: func(err error) {
		if err != nil {
			t.Error(err)
		}
	}})
	j.self.process.Start += start
	go j.Run(t.Context())
	return j
}

func TestTheNextReadsWhatWasLastSet(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "journal")
	first, next := run(t, dir, 1), run(t, dir, 2)
	kept, removed := first.Entry(Exec), first.Entry(Exec)
	for _, e := range []*Entry{kept, removed, first.Entry(Stop)} {
		e.Set(Content{})
		first.Flush(time.Minute)
	}
	kept.Set(longest)
	removed.Remove()
	first.Entry(Exec).Set(Content{Container: "../escape"})
	first.Flush(time.Minute)
	first.Freeze()
	kept.Remove()
	first.Flush(time.Minute)

	if got := next.Others(Exec); len(got) != 1 || got[0].Content != longest || !got[0].Orphaned() || len(first.Others(Exec)) > 0 {
		t.Errorf("got %+v", got)
	}
}

// This name is the format's first version, which every release must read.
func TestFormat(t *testing.T) {
	got, ok := parse("exec,_0a1b2c3d,700,5000,3,6100,_c0ffee,6000,_e1,812,6005,true")
	want := Record{
		Kind: Exec, author: author{"0a1b2c3d", proc.ID{PID: 700, Start: 5000}}, number: 3,
		Content: Content{Time: 6100, Container: "c0ffee", Checkpoint: process.Checkpoint{NotBefore: 6000, Key: "e1", Leader: 812, Started: 6005, Exited: true}},
	}
	if !ok || got != want {
		t.Errorf("got %+v", got)
	}
}

func TestCrashesAreCountedWithinTheWindowAndTheBoot(t *testing.T) {
	dir := t.TempDir()
	j := run(t, dir, 1)
	gone := func(start proc.Ticks) author { return author{j.self.boot, proc.ID{PID: os.Getpid(), Start: start}} }
	alive, _ := proc.Read(os.Getpid())
	for _, r := range []Record{
		{Kind: Run, author: gone(1)},
		{Kind: Crash, author: gone(2), Content: Content{Time: proc.Now()}},
		{Kind: Crash, author: gone(3), Content: Content{Time: proc.Now() - 600}},
		{Kind: Run, author: gone(alive.Start)},
		{Kind: Run, author: author{boot: "earlier"}},
	} {
		if err := os.WriteFile(filepath.Join(dir, r.name()), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if n := j.Crashes(5 * time.Second); n != 2 {
		t.Errorf("counted %d", n)
	}
	j.ForgetCrashes()
	if left, _ := os.ReadDir(dir); len(left) != 1 {
		t.Errorf("want only the live one's record, got %v", left)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(Record{Kind: Exec, Content: longest}.name())
	f.Add("run,_,0,0,0,0,_,0,_,0,0,false")
	f.Add("stop,_a,1,2,3,4,_../x")
	f.Fuzz(func(t *testing.T, name string) {
		if r, ok := parse(name); ok && (strings.ContainsAny(r.Container+r.Checkpoint.Key, "/,. ") || strings.Count(name, ",") != 11) {
			t.Errorf("accepted %q as %+v", name, r)
		}
	})
}
