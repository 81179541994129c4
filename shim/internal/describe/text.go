package describe

import (
	"path"
	"strings"
)

const maxNameBytes = 64

// Truncate returns at most limit bytes of s as valid UTF-8, which protobuf
// demands of a string.
func Truncate(s string, limit int) string {
	// The copy frees the rest, which may be megabytes.
	return strings.ToValidUTF8(strings.Clone(s[:min(len(s), limit)]), "?")
}

// TruncateAll returns the first limit bytes of args, counting one between two.
func TruncateAll(args []string, limit int) []string {
	var kept []string
	for _, arg := range args {
		if limit <= 0 {
			break
		}
		kept = append(kept, Truncate(arg, limit))
		limit -= len(arg) + 1
	}
	return kept
}

// Program returns the name of the program that command runs. People do put a
// whole command line in the first element by mistake.
func Program(command []string) string {
	if len(command) == 0 {
		return ""
	}
	for word := range strings.FieldsSeq(command[0]) {
		name, _, _ := strings.Cut(word, "=")
		return Truncate(path.Base(name), maxNameBytes)
	}
	return ""
}
