package main

import "runtime/debug"

// release is set by the linker for make dist, so that a binary and its package agree.
var release string

// version is otherwise the module's, which Go takes from the git tag or commit.
func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
