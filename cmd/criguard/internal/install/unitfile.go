package install

import (
	"strings"
	"unicode"
)

// serviceValues returns what a unit file assigns to a key of [Service], in order.
//
// go-systemd's parser will not do: it ends a continued line at CRLF, and takes
// a comment within one for its text. Either would drop flags of kubelet's.
func serviceValues(text, key string) (values []string) {
	var section string
	for _, line := range logicalLines(text) {
		if strings.HasPrefix(line, "[") {
			section = line
		} else if name, value, ok := strings.Cut(line, "="); ok && section == "[Service]" && strings.TrimSpace(name) == key {
			values = append(values, strings.TrimSpace(value))
		}
	}
	return values
}

// logicalLines drops comments and joins continued lines, as in systemd.syntax(7).
func logicalLines(text string) (lines []string) {
	var pending string
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		line = strings.TrimRight(line, "\r\n")
		if start := strings.TrimSpace(line); strings.HasPrefix(start, "#") || strings.HasPrefix(start, ";") {
			continue
		}
		// Two backslashes stand for one, and continue nothing.
		if backslashes := len(line) - len(strings.TrimRight(line, `\`)); backslashes%2 == 1 {
			pending += line[:len(line)-1] + " "
			continue
		}
		lines, pending = append(lines, strings.TrimSpace(pending+line)), ""
	}
	return append(lines, strings.TrimSpace(pending))
}

// words splits a value at spaces that are not quoted or escaped.
func words(value string) (all []string) {
	var (
		word            strings.Builder
		quote           rune
		inWord, escaped bool
	)
	for _, r := range value {
		switch {
		case escaped:
			escaped = false
			word.WriteRune(r)
		case r == '\\':
			inWord, escaped = true, true
		case quote != 0 && r == quote:
			quote = 0
		case quote == 0 && (r == '"' || r == '\''):
			inWord, quote = true, r
		case quote != 0 || !unicode.IsSpace(r):
			inWord = true
			word.WriteRune(r)
		case inWord:
			all, inWord = append(all, word.String()), false
			word.Reset()
		}
	}
	if inWord {
		all = append(all, word.String())
	}
	return all
}
