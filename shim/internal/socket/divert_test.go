package socket

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestDivertKeepsTheSocket(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	l, err := Listen(t.Context(), path)
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	served := func(path string) bool { return errors.Is(removeStale(t.Context(), path), ErrInUse) }

	for _, target := range []string{"/runtime", "/standby", "/standby"} {
		if err := Divert(path, target); err != nil || Diversion(path) != target || !served(Original(path)) {
			t.Errorf("diverted to %q, want %q: %v", Diversion(path), target, err)
		}
	}
	for range 2 {
		if err := Reclaim(path); err != nil || Original(path) != path || !served(path) {
			t.Errorf("the socket is not back: %v", err)
		}
	}
	if files, _ := os.ReadDir(filepath.Dir(path)); len(files) != 1 {
		t.Errorf("left %v", files)
	}
}

func TestDivertWithNoSocket(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "s")
	if err := errors.Join(Reclaim(path), Divert(path, "/standby")); err != nil || Diversion(path) != "/standby" {
		t.Errorf("diverted to %q: %v", Diversion(path), err)
	}
	err := Reclaim(path)
	if files, _ := os.ReadDir(filepath.Dir(path)); err != nil || len(files) != 0 {
		t.Errorf("left %v: %v", files, err)
	}
}
