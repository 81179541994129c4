package containerd

import (
	"encoding/json"
	"testing"

	"golang.org/x/sys/unix"
)

var unlimited = unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}

func TestExecSpec(t *testing.T) {
	const tag = 1 << 52
	for name, test := range map[string]struct {
		container string
		inherited unix.Rlimit
		want      string
	}{
		"unknown fields stay": {
			`{"args":["app"],"terminal":true,"future":{"n":18446744073709551615}}`, unlimited,
			`{"args":["check"],"future":{"n":18446744073709551615},"rlimits":[{"type":"RLIMIT_LOCKS","hard":18446744073709551615,"soft":4503599627370496}]}`,
		},
		"the spec's limits stay": {
			`{"rlimits":[{"type":"RLIMIT_LOCKS","hard":9007199254740992,"soft":5},{"type":"RLIMIT_NOFILE","hard":2,"soft":1}]}`, unix.Rlimit{},
			`{"args":["check"],"rlimits":[{"type":"RLIMIT_LOCKS","hard":9007199254740992,"soft":4503599627370496},{"type":"RLIMIT_NOFILE","hard":2,"soft":1}]}`,
		},
		"the spec leaves no room": {
			`{"rlimits":[{"type":"RLIMIT_LOCKS","hard":9,"soft":5}]}`, unlimited,
			`{"args":["check"],"rlimits":[{"type":"RLIMIT_LOCKS","hard":9,"soft":5}]}`,
		},
		"the shim leaves no room": {`{}`, unix.Rlimit{Cur: 9, Max: 9}, `{"args":["check"]}`},
		"no spec":                 {``, unlimited, ``},
		"a null spec":             {`null`, unlimited, ``},
		"bad limits":              {`{"rlimits":7}`, unlimited, ``},
	} {
		spec, err := execSpec(json.RawMessage(test.container), []string{"check"}, tag, test.inherited)
		if got := string(spec.GetValue()); got != test.want || (err != nil) != (test.want == "") {
			t.Errorf("%s: got %s, %v", name, got, err)
		}
	}
}
