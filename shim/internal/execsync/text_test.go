package execsync

import (
	"bytes"
	"strings"
	"testing"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestProgramShowsNoArguments(t *testing.T) {
	for first, want := range map[string]string{
		"/usr/bin/curl":            "curl",
		" mysql -psecret":          "mysql",
		"curl http://u:secret@x/y": "curl",
		"TOKEN=a/secret check":     "TOKEN",
		"":                         "",
	} {
		if got := program([]string{first, "secret"}); got != want {
			t.Errorf("%q: got %q", first, got)
		}
	}
}

func FuzzTruncateAll(f *testing.F) {
	f.Add("naïve words\xff", 3)
	f.Fuzz(func(t *testing.T, line string, limit int) {
		got := strings.Join(truncateAll(strings.Split(line, " "), limit), " ")
		if !utf8.ValidString(got) || len(got) > max(limit, 0) || utf8.ValidString(line) && len(line) < limit && got != line {
			t.Errorf("got %q", got)
		}
	})
}

func FuzzWithTimeout(f *testing.F) {
	// A container, a command, a timeout and an unknown field 99.
	f.Add([]byte("\x0a\x01c\x12\x02sh\x18\x01\x9a\x06\x03new"), int64(6))
	f.Fuzz(func(t *testing.T, raw []byte, seconds int64) {
		var want, got runtimeapi.ExecSyncRequest
		if seconds <= 0 || proto.Unmarshal(raw, &want) != nil {
			return
		}
		want.Timeout = seconds
		changed := withTimeout(raw, seconds)
		if err := proto.Unmarshal(changed, &got); err != nil || !proto.Equal(&got, &want) || !bytes.HasPrefix(changed, raw) {
			t.Errorf("got %v, %v", &got, err)
		}
	})
}
