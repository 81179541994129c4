package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestAnnotationsOnlyLoosenAndOnlyWhereAllowed(t *testing.T) {
	c, err := Read("f", strings.NewReader(`
exec: {minTimeout: 2s}
rules:
  - {match: {namespace: [open, audited]}, exec: {podAnnotations: allow}}
  - {match: {namespace: audited}, exec: {mode: audit}}
`))
	if err != nil {
		t.Fatal(err)
	}
	for _, test := range []struct{ namespace, key, value, want, explained string }{
		{"closed", "mode", "off", "enforce 2s", "podAnnotations is not allow"},
		{"open", "mode", "Audit", "audit 2s", "the pod's annotation"},
		{"open", "min-timeout", "5s", "enforce 5s", "the pod's annotation"},
		{"audited", "mode", "off", "off 2s", "the pod's annotation"},
		{"audited", "mode", "enforce", "audit 2s", "stricter"},
		{"open", "min-timeout", "none", "enforce 2s", "stricter"},
		{"open", "min-timeout", "5", "enforce 2s", "needs a unit"},
		{"open", "min-timeout", "25h", "enforce 2s", "want 0s to 24h"},
		{"open", "kill", "at-once", "enforce 2s", "no such setting"},
	} {
		subject := Subject{Namespace: test.namespace, PodAnnotations: map[string]string{"criguard.io/" + test.key: test.value}}
		s, explained := c.Exec.Resolve(subject), fmt.Sprint(c.Exec.Explain(subject))
		if got := fmt.Sprint(s.Mode, " ", s.MinTimeout); got != test.want || s.Kill != Clean || !strings.Contains(explained, test.explained) {
			t.Errorf("%+v: got %s, and %s", test, got, explained)
		}
	}
}
