// Package node runs a program on a throwaway node: a real container runtime in
// private mount, PID, network, UTS, IPC and cgroup namespaces.
//
// [Main] runs the calling binary in three stages:
//
//	host     makes one cgroup subtree, and removes it at the end
//	init     PID 1 of the node: mounts its file systems and reaps orphans
//	payload  starts the runtime and calls the caller's function
//
// The node's /run, /var/lib and /var/log are in memory and its own, so it cannot
// reach a runtime that the machine has, and all that it writes goes with it.
package node
