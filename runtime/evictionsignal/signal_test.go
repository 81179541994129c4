package evictionsignal

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/criguard/criguard/runtime/kubelet"
)

func TestPodGroups(t *testing.T) {
	for _, test := range []struct {
		settings kubelet.Settings
		want     []string
	}{
		{kubelet.Settings{CgroupRoot: "/"}, []string{"/kubepods", "/kubepods.slice"}},
		{kubelet.Settings{CgroupRoot: "/my-root", SystemdDriver: true}, []string{"/my_root.slice/my_root-kubepods.slice", "/my-root/kubepods"}},
	} {
		if got := podGroups(&test.settings); !slices.Equal(got, test.want) {
			t.Errorf("got %q", got)
		}
	}
}

func TestHugePagesOfEverySize(t *testing.T) {
	dir := t.TempDir()
	for size, pages := range map[string]string{"hugepages-2048kB": "3\n", "hugepages-1048576kB": "1\n"} {
		if err := errors.Join(os.Mkdir(filepath.Join(dir, size), 0o755), os.WriteFile(filepath.Join(dir, size, "nr_hugepages"), []byte(pages), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	if got := hugePages(dir); got != 1<<30+6<<20 {
		t.Errorf("got %d", got)
	}
}
