//go:build e2e

package suite

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Borrow returns the path of one of the machine's programs, and the mounts that
// a container needs to run it.
func Borrow(t *testing.T, part, name string) (string, []string) {
	t.Helper()
	path, err := exec.LookPath(name)
	if err == nil && part == "python" {
		// What is on PATH may be a version manager's script.
		var out []byte
		out, err = exec.CommandContext(t.Context(), path, "-c", "import sys; print(sys.executable, end='')").Output()
		path = string(out)
	}
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		Missing(t, part, fmt.Sprintf("%s is not on PATH: %v", name, err))
	}
	mounts := slices.DeleteFunc([]string{"/usr", "/lib", "/lib64"}, func(dir string) bool {
		_, err := os.Stat(dir)
		return err != nil
	})
	if prefix := filepath.Dir(filepath.Dir(path)); !strings.HasPrefix(prefix, "/usr") {
		mounts = append(mounts, prefix)
	}
	return path, mounts
}
