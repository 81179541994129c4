package cgroup

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestPIDs(t *testing.T) {
	root := t.TempDir()
	for dir, procs := range map[string]string{"": "30\n0\n10\n10\n", "a": "", "a/b": "20\n"} {
		if err := os.MkdirAll(filepath.Join(root, dir), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(filepath.Join(root, dir, "cgroup.procs"), []byte(procs), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := Group(root).PIDs(); err != nil || !slices.Equal(got, []int{10, 20, 30}) {
		t.Errorf("got %v, %v", got, err)
	}
	if got, err := Group(filepath.Join(root, "removed")).PIDs(); err != nil || len(got) > 0 {
		t.Errorf("a removed group: got %v, %v", got, err)
	}
}
