// Package hang lists ways in which a probe's script can hang.
package hang

import (
	"fmt"
	"time"

	"github.com/criguard/criguard/test/node"
)

// Shape is a script for sh -c that does not finish by itself.
type Shape struct {
	Name   string
	Script string
	// Daemons is how many of its processes detach so far that they are spared.
	Daemons int
	// Adopted is how many of the others PID 1 has adopted by the deadline.
	Adopted int
}

// HeldReply exits at once, but its child keeps its output open.
var HeldReply = Shape{Name: "exits, child holds stdout", Script: "/bin/sleep 300 & echo ok", Adopted: 1}

// ChildHoldsStdout is the shape that containerd never answers.
var ChildHoldsStdout = Shape{Name: "child holds stdout", Script: "/bin/sleep 300; true"}

// FullDaemon leaves a process with no tie to the exec.
var FullDaemon = Shape{Name: "full daemon", Script: "(setsid env -i /bin/sleep 300 </dev/null >/dev/null 2>&1 &); exec sleep 300", Daemons: 1}

// Shapes returns the common scripts whose right result is a timeout.
func Shapes() []Shape {
	// criguard's own time for a diagnosis is not stretched, so an emulated guest gets fewer processes to look at.
	betweenForks := 20 * time.Millisecond
	if node.Emulated() {
		betweenForks = 100 * time.Millisecond
	}
	return []Shape{
		{Name: "plain", Script: "exec sleep 300"},
		ChildHoldsStdout,
		{Name: "pipeline", Script: "/bin/sleep 300 | cat; true"},
		{Name: "ignores TERM", Script: "trap '' TERM; /bin/sleep 300; true"},
		{Name: "child, output closed", Script: "/bin/sleep 300 >/dev/null 2>&1; true"},
		{Name: "new session", Script: "setsid /bin/sleep 300 & wait"},
		{Name: "keeps forking", Script: fmt.Sprintf("while :; do /bin/sleep 300 & /bin/sleep %g; done", node.Scale(betweenForks).Seconds())},
		FullDaemon,
	}
}

// SingleTies returns scripts that each leave a process with only one tie to the exec.
func SingleTies() []Shape {
	return []Shape{
		{Name: "parent chain only", Script: "setsid /bin/sleep 300 >/dev/null 2>&1 & wait", Daemons: 1},
		{Name: "session only", Script: "(sh -c 'kill -9 $PPID; exec /bin/sleep 300'; true) >/dev/null 2>&1; exec sleep 300", Adopted: 1},
		{Name: "pipes only", Script: "(setsid /bin/sleep 300 &); exec sleep 300", Adopted: 1},
	}
}
