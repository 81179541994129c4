package probes

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func TestCommandName(t *testing.T) {
	for _, test := range []struct {
		want    string
		command []string
	}{
		{"pg_isready", []string{"/usr/bin/pg_isready", "-U", "secret"}},
		{"ping.sh", []string{"sh", "-c", "/health/ping.sh 5"}},
		{"ping.sh", []string{"/bin/bash", "-e", "/health/ping.sh", "secret"}},
		{"pg_isready", []string{"/bin/sh", "-c", "-e", "exec pg_isready -U secret"}},
		{"mysqladmin", []string{"bash", "-euo", "pipefail", "-c", "PASSWORD='a secret'\nif [[ -f x ]]; then PASSWORD=$(cat x); fi\nmysqladmin status -p\"$PASSWORD\""}},
		{"redis-cli", []string{"sh", "-ec", `[ "$(timeout 5 redis-cli -a secret ping)" = PONG ]`}},
		{"check", []string{"timeout", "-k", "1", "5s", "env", "TOKEN=secret", "sh", "-c", `cd /app && "$HOME/bin/check" | grep -q ok`}},
		{"env", []string{"env", "-u", "secret", "check"}},
		{"sh", []string{"sh", "-c", `"$CHECK" secret`}},
		{"sh", []string{"sh", "-c", "test -e /tmp/secret"}},
		{"sh", []string{"sh", "-c", "PASSWORD='an open secret"}},
		{"sh", []string{"sh", "-c", strings.Repeat("(", 1<<20)}},
		{"sh", []string{"sh", "-s", "secret"}},
		{"bash", []string{"bash", "-O", "extglob", "-c", "check"}},
		{"cat", []string{"sh", "-c", "cat /tmp/healthy | grep ok"}},
		{"sh", []string{"sh"}},
		{"", nil},
	} {
		if got := commandName(test.command); got != test.want {
			t.Errorf("%.80q: got %q, want %q", test.command, got, test.want)
		}
	}
}

func FuzzCommandName(f *testing.F) {
	f.Add("-c", "A=1 timeout 5 sh -c 'check | cat'")
	f.Add("-o", "")
	f.Fuzz(func(t *testing.T, option, script string) {
		if name := commandName([]string{"sh", option, script}); name == "" || len(name) > 64 || !utf8.ValidString(name) {
			t.Errorf("got %q", name)
		}
	})
}
