package socket

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
)

func TestOneOfManyReplacesAStaleSocket(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		t.Fatal(err)
	}
	stale.SetUnlinkOnClose(false)
	_ = stale.Close()

	var (
		won    atomic.Int32
		racers sync.WaitGroup
	)
	for range 32 {
		racers.Go(func() {
			if l, err := Listen(t.Context(), path); err == nil {
				won.Add(1)
				t.Cleanup(func() { _ = l.Close() })
			} else if !errors.Is(err, ErrInUse) {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	if won.Load() != 1 {
		t.Errorf("%d listeners", won.Load())
	}
}

func TestLinkReplacesOnlyLinks(t *testing.T) {
	dir := t.TempDir()
	link := filepath.Join(dir, "a", "link")
	for _, target := range []string{"/old", "/new", "/new"} {
		err := Link(target, link)
		if got, _ := os.Readlink(link); err != nil || got != target {
			t.Errorf("got %q, %v", got, err)
		}
	}
	if Link("/new", filepath.Join(dir, "a")) == nil {
		t.Error("a directory was replaced")
	}
}
