package state

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestSaveProgram(t *testing.T) {
	dir, program := Dir(t.TempDir()), filepath.Join(t.TempDir(), "criguard")
	saved := filepath.Join(dir.Standby(), "criguard")
	save := func(content string, modified int64) os.FileInfo {
		t.Helper()
		err := errors.Join(os.MkdirAll(dir.Standby(), 0o700), os.WriteFile(program, []byte(content), 0o700),
			os.Chtimes(program, time.Time{}, time.Unix(modified, 0)), dir.SaveProgram(program), os.Truncate(program, 0))
		got, readErr := os.ReadFile(saved)
		info, statErr := os.Stat(saved)
		if err := errors.Join(err, readErr, statErr); err != nil || string(got) != content || info.Mode() != 0o700 {
			t.Fatalf("saved %q, want %q: %v", got, content, err)
		}
		return info
	}
	if !os.SameFile(save("v2", 2), save("v2", 2)) {
		t.Error("the same program was copied again")
	}
	save("v1", 1)
}
