//go:build e2e

package late_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

const (
	// A detached app has its own output. An attached one has the exec's, and never ends.
	detachedApp, attachedApp = "/bin/sleep 600.", "/bin/sleep 700."
	// slowStep lasts until the test opens the gate, well after the deadline.
	slowStep = "cat gate"
)

// script is a probe made of random parts. It runs in a directory of its own, where
// the file app has the pid of a process that stands for the app.
type script struct {
	random *rand.Rand
	// files are the scripts that it calls, by name. main is its own text.
	files map[string]string
	main  string
	// names counts those given out, so that no two parts race for a file.
	names  int
	paused bool
}

// place is where in a script a part is.
type place struct {
	depth int
	// ownOutput is true if the standard output there is not the exec's.
	ownOutput bool
}

// newScript returns one whose main process is still running at its deadline.
func newScript(seed uint64) *script {
	s := &script{random: rand.New(rand.NewPCG(seed, 29)), files: map[string]string{}}
	s.main = s.body(place{}) + "; " + slowStep + "; " + s.mark()
	return s
}

func (s *script) name(prefix string) string {
	s.names++
	return fmt.Sprint(prefix, s.names)
}

func (s *script) mark() string {
	return "echo x >>" + s.name("mark")
}

func (s *script) oneOf(choices ...string) string {
	return choices[s.random.IntN(len(choices))]
}

// body is a few statements, of which one is slow, or has one inside it.
func (s *script) body(at place) string {
	var statements []string
	for range s.random.IntN(3) {
		statements = append(statements, s.quick(at))
	}
	statements = append(statements, s.slow(at))
	for range s.random.IntN(3) {
		statements = append(statements, s.quick(at))
	}
	return strings.Join(statements, "; ")
}

func (s *script) quick(at place) string {
	switch s.random.IntN(8) {
	case 0:
		return "echo output"
	case 1:
		return "{ " + s.oneOf("", "setsid ") + s.name(detachedApp) + s.oneOf(" >/dev/null 2>&1", " >log", " <app >log 2>&1") + " & }"
	case 2:
		if !at.ownOutput {
			return "{ " + s.oneOf("", "setsid ") + s.name(attachedApp) + " & }"
		}
	}
	return s.mark()
}

// call puts a body in a file, and returns the command that runs it.
func (s *script) call(body string) string {
	name := s.name("script")
	s.files[name] = body
	return s.oneOf("sh", "dash", "bash") + " " + name
}

func (s *script) slow(at place) string {
	if at.depth == 4 {
		return s.oneOf(slowStep, "read line <gate")
	}
	inner := place{at.depth + 1, at.ownOutput}
	redirected := place{at.depth + 1, true}
	switch s.random.IntN(13) {
	case 0:
		lock := s.name("lock")
		return fmt.Sprintf("mkdir %s; %s; rmdir %[1]s", lock, s.body(inner))
	case 1:
		lock := s.name("lock")
		return s.call(fmt.Sprintf("mkdir %s; trap 'rmdir %[1]s' EXIT; %s", lock, s.body(inner)))
	case 2:
		return s.call(fmt.Sprintf("trap '%s' TERM; { %s; true; } || /bin/kill -9 $(cat app)", s.mark(), s.body(inner)))
	case 3:
		return "(" + s.body(inner) + ")"
	case 4:
		return "{ " + s.body(redirected) + "; } | " + s.oneOf("cat", "wc -l >"+s.name("count"))
	case 5:
		return "x=$( " + s.body(redirected) + " )"
	case 6:
		return "{ " + s.body(inner) + "; } & wait $!"
	case 7:
		return "{ { " + s.body(redirected) + "; } >/dev/null 2>&1 & }"
	case 8:
		return "{ " + s.body(redirected) + "; } " + s.oneOf(">/dev/null", ">/dev/null 2>&1 </dev/null")
	case 9:
		return "{ setsid " + s.call(s.body(inner)) + " & wait $!; }"
	case 10:
		return s.oneOf("", "env -i PATH=/bin ", "nohup ") + s.call(s.body(inner))
	case 11:
		if !s.paused {
			s.paused = true
			return "kill -STOP $(cat app); " + s.body(inner) + "; kill -CONT $(cat app)"
		}
	}
	return slowStep
}
