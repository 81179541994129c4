package execsync

import (
	"path"
	"strings"
)

const (
	maxIDLength  = 64
	maxNameBytes = 64
)

// truncate returns at most limit bytes of s as valid UTF-8, which protobuf
// demands of a string.
func truncate(s string, limit int) string {
	// The copy frees the rest, which may be megabytes.
	return strings.ToValidUTF8(strings.Clone(s[:min(len(s), limit)]), "?")
}

// truncateAll returns the first limit bytes of args, counting one between two.
func truncateAll(args []string, limit int) []string {
	var kept []string
	for _, arg := range args {
		if limit <= 0 {
			break
		}
		kept = append(kept, truncate(arg, limit))
		limit -= len(arg) + 1
	}
	return kept
}

// program returns the name of the program that command runs. People do put a
// whole command line in the first element by mistake.
func program(command []string) string {
	if len(command) == 0 {
		return ""
	}
	for word := range strings.FieldsSeq(command[0]) {
		name, _, _ := strings.Cut(word, "=")
		return truncate(path.Base(name), maxNameBytes)
	}
	return ""
}
