package cgroup

import (
	"os"
	"path/filepath"
	"strings"
)

// Freezer is where a group is frozen. Its zero value is never frozen.
type Freezer struct {
	group Group
	v2    bool
}

// Freezer returns that of the group at path, from the top of the hierarchies.
func (m Mounts) Freezer(path string) Freezer {
	if group := m.at("freezer", path); group != "" {
		return Freezer{group: group}
	}
	return Freezer{group: m.at("", path), v2: true}
}

// Frozen reports whether the group is, by itself or with a group above it.
func (f Freezer) Frozen() bool {
	if f.v2 {
		return strings.Contains(f.group.read("cgroup.events"), "frozen 1")
	}
	// The states are THAWED, FREEZING and FROZEN.
	return strings.HasPrefix(f.group.read("freezer.state"), "FR")
}

// Thaw undoes a freeze of the group itself.
func (f Freezer) Thaw() error {
	file, value := "freezer.state", "THAWED"
	if f.v2 {
		file, value = "cgroup.freeze", "0"
	}
	return os.WriteFile(filepath.Join(string(f.group), file), []byte(value), 0)
}
