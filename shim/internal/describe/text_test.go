package describe

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func TestProgramShowsNoArguments(t *testing.T) {
	for first, want := range map[string]string{
		"/usr/bin/curl":            "curl",
		" mysql -psecret":          "mysql",
		"curl http://u:secret@x/y": "curl",
		"TOKEN=a/secret check":     "TOKEN",
		"":                         "",
	} {
		if got := Program([]string{first, "secret"}); got != want {
			t.Errorf("%q: got %q", first, got)
		}
	}
}

func FuzzTruncateAll(f *testing.F) {
	f.Add("naïve words\xff", 3)
	f.Fuzz(func(t *testing.T, line string, limit int) {
		got := strings.Join(TruncateAll(strings.Split(line, " "), limit), " ")
		if !utf8.ValidString(got) || len(got) > max(limit, 0) || utf8.ValidString(line) && len(line) < limit && got != line {
			t.Errorf("got %q", got)
		}
	})
}
