package cri

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestSocketPath(t *testing.T) {
	t.Chdir("/")
	for endpoint, want := range map[string]string{
		"unix:///run/a.sock":           "/run/a.sock",
		"unix:/run/a.sock":             "/run/a.sock",
		"/run//b/../a.sock":            "/run/a.sock",
		"/run/100%/a b#c?.sock":        "/run/100%/a b#c?.sock",
		"a.sock":                       "/a.sock",
		"":                             "",
		"unix://":                      "",
		"unix://run/a.sock":            "",
		"tcp://localhost:1":            "",
		"/" + strings.Repeat("x", 107): "",
	} {
		if got, err := SocketPath(endpoint); got != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %q, %v", endpoint, got, err)
		}
	}
}

func FuzzSocketPath(f *testing.F) {
	for _, seed := range []string{"unix:///a", "a", "unix:/a", "://", "/a/unix://b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, endpoint string) {
		path, err := SocketPath(endpoint)
		if err != nil {
			return
		}
		if again, err := SocketPath("unix://" + path); !filepath.IsAbs(path) || again != path || err != nil {
			t.Errorf("%q gave %q, which gives %q, %v", endpoint, path, again, err)
		}
	})
}
