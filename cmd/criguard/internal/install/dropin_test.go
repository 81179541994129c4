package install

import (
	"strings"
	"testing"
)

const (
	unitPath  = "/usr/lib/systemd/system/kubelet.service"
	kubeadm   = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf"
	plainUnit = "[Unit]\nDescription=kubelet\n\n[Service]\nExecStart=/usr/bin/kubelet\n\n[Install]\nWantedBy=multi-user.target\n"
	// reset begins a drop-in that replaces the command.
	reset = "[Service]\nExecStart=\nExecStart="
)

func commandWith(t *testing.T, path, text string) (string, error) {
	t.Helper()
	m, _ := newMachine(t, map[string]string{
		unitPath: plainUnit, path: text, dropInFile: dropIn("/usr/bin/kubelet --stale", endpointFor("")),
		"/usr/bin/kubelet": "\x7fELF", "/opt/kubelet-wrapper": "#!/bin/sh\n",
	})
	return m.kubeletCommand([]string{unitPath, path, dropInFile})
}

func TestKubeletCommand(t *testing.T) {
	long := "/usr/bin/kubelet --node-labels=" + strings.Repeat("a=b,", 2000)
	for name, c := range map[string]struct{ dropIn, want string }{
		"no command in the drop-in": {"[Service]\nEnvironment=A=b\nExecStartPre=/bin/true\n", "/usr/bin/kubelet"},
		"kubeadm's":                 {reset + "/usr/bin/kubelet $KUBELET_CONFIG_ARGS $KUBELET_EXTRA_ARGS\n", "/usr/bin/kubelet $KUBELET_CONFIG_ARGS $KUBELET_EXTRA_ARGS"},
		"continued":                 {reset + "/usr/bin/kubelet\\\n--a\\\n--b\nRestart=always\n", "/usr/bin/kubelet --a --b"},
		"from Notepad":              {"\ufeff[Service]\r\nExecStart=\r\nExecStart=/usr/bin/kubelet\\\r\n--a\r\n", "/usr/bin/kubelet --a"},
		"a flag commented out":      {reset + "/usr/bin/kubelet\\\n  # --a \\\n; --b\n--c\n", "/usr/bin/kubelet --c"},
		"continued to a blank line": {reset + "/usr/bin/kubelet --a \\\n\nRestart=always\n", "/usr/bin/kubelet --a"},
		"continued to the end":      {reset + "/usr/bin/kubelet --a \\", "/usr/bin/kubelet --a"},
		"a backslash at the end":    {reset + "/usr/bin/kubelet --a=\\\\\nRestart=always\n", `/usr/bin/kubelet --a=\\`},
		"a comment that ends so":    {"[Service]\n# old \\\nExecStart=\nExecStart=/opt/kubelet", "/opt/kubelet"},
		"spaces":                    {" [Service] \n\tExecStart = \n  ExecStart =\t/usr/bin/kubelet --a \n", "/usr/bin/kubelet --a"},
		"reset twice":               {reset + "/bin/false\n" + reset + "/opt/kubelet\n", "/opt/kubelet"},
		"another section":           {"[X-Notes]\nExecStart=/bin/false\nno assignment\n", "/usr/bin/kubelet"},
		"prefixes":                  {reset + "-@/usr/bin/kubelet kubelet --a\n", "-@/usr/bin/kubelet kubelet --a"},
		"quotes":                    {reset + `"/opt/k 8/kubelet" '--a=x ; y' "--b=\"c\"" --n=%H # d` + "\n", `"/opt/k 8/kubelet" '--a=x ; y' "--b=\"c\"" --n=%H # d`},
		"a long line":               {reset + long + "\n", long},
	} {
		t.Run(name, func(t *testing.T) {
			if got, err := commandWith(t, kubeadm, c.dropIn); err != nil || got != c.want {
				t.Errorf("got %q, %v; want %q", got, err, c.want)
			}
		})
	}
}

func TestCommandsThatTakeNoFlag(t *testing.T) {
	for command, want := range map[string]string{
		"/bin/sh -c 'exec /usr/bin/kubelet'":       "by way of /bin/sh",
		"|/usr/bin/kubelet":                        "by way of |",
		"/opt/kubelet-wrapper --a":                 "by way of /opt/kubelet-wrapper",
		"/usr/bin/kubelet --":                      "no flag can follow",
		"/usr/bin/kubelet ; /bin/true":             "no flag can follow",
		`/usr/bin/kubelet "--a`:                    "no flag can follow",
		"/usr/bin/kubelet \\ \n--a":                "no flag can follow",
		"":                                         "0 ExecStart",
		"/usr/bin/kubelet\nExecStart=/opt/kubelet": "2 ExecStart",
	} {
		if got, err := commandWith(t, kubeadm, reset+command); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %q, %v; want %q", command, got, err, want)
		}
	}
}

func TestALaterDropIn(t *testing.T) {
	const later = "/run/systemd/system/kubelet.service.d/zzz.conf"
	if _, err := commandWith(t, later, "[Service]\nNice=1\n"); err != nil {
		t.Errorf("one that leaves the command alone: %v", err)
	}
	if _, err := commandWith(t, later, reset+"/usr/bin/kubelet\n"); err == nil || !strings.Contains(err.Error(), later) {
		t.Errorf("one that would win: got %v", err)
	}
}
