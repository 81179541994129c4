package install

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/kubelet"
)

// newMachine returns a directory with the given files, on which nothing runs, systemd included.
func newMachine(t *testing.T, files map[string]string) (*Machine, *strings.Builder) {
	t.Helper()
	out := &strings.Builder{}
	m := &Machine{
		Root: t.TempDir(), Out: out, Timeout: DefaultTimeout,
		Status:  func(context.Context) (*criguardv1.GetStatusResponse, error) { return nil, errors.New("not running") },
		Kubelet: func(context.Context) (*kubelet.Settings, error) { return nil, kubelet.ErrNotFound },
	}
	for path, content := range files {
		if err := errors.Join(os.MkdirAll(filepath.Dir(m.Root+path), 0o755), os.WriteFile(m.Root+path, []byte(content), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	return m, out
}

func filesOf(t *testing.T, m *Machine) map[string]string {
	t.Helper()
	files := map[string]string{}
	if err := fs.WalkDir(os.DirFS(m.Root), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files["/"+path] = m.read("/" + path)
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
	return files
}
