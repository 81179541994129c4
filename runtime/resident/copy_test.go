package resident

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestTheCopyIsMadeAgainIfItGoes(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can open the copy")
	}
	c := NewCopy(filepath.Join(t.TempDir(), ProgramName), filepath.Join(t.TempDir(), "copies"))
	defer c.Close()
	paths := map[string]bool{}
	for _, program := range []string{"old", "new", "new"} {
		err := os.WriteFile(c.program, []byte(program), 0o755)
		path, pathErr := c.Path()
		got, readErr := os.ReadFile(path)
		if err := errors.Join(err, pathErr, readErr, os.Remove(path)); err != nil || string(got) != program {
			t.Fatalf("%s has %q, want %q: %v", path, got, program, err)
		}
		paths[path] = true
	}
	if len(paths) != 2 {
		t.Errorf("two programs have the copies %v", paths)
	}
}
