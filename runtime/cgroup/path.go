package cgroup

import (
	"path"
	"strings"
)

// SpecPath turns the cgroupsPath of an OCI spec into a path from the top of the
// hierarchy. With the systemd driver it is written "slice:prefix:name".
func SpecPath(cgroupsPath string) string {
	parts := strings.Split(cgroupsPath, ":")
	if len(parts) != 3 || !strings.HasSuffix(parts[0], ".slice") {
		return path.Join("/", cgroupsPath)
	}
	return path.Join(SlicePath(strings.TrimSuffix(path.Base(parts[0]), ".slice")), parts[1]+"-"+parts[2]+".scope")
}

// SlicePath returns where systemd puts a slice: "a-b" is in /a.slice/a-b.slice.
func SlicePath(name string) string {
	full := "/"
	words := strings.FieldsFunc(name, func(r rune) bool { return r == '-' })
	for i := range words {
		full = path.Join(full, strings.Join(words[:i+1], "-")+".slice")
	}
	return full
}
