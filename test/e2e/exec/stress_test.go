//go:build e2e

package exec_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

const (
	stressContainers = 4
	stressWorkers    = 16
	stressSeed       = 1
	// atTheDeadline leaves no doubt about which commands are to reach their end.
	atTheDeadline = "exec: {childGrace: 0}"
	// maxStreams keeps a machine that falls behind from being sent ever more at once.
	maxStreams = 24
)

// stress sends execs that all have one command line, which runs for twice the
// short timeout. Whether an exec is hung or healthy depends only on the timeout
// that it is sent with, so a kill of the wrong one shows in another's result.
type stress struct {
	t          *testing.T
	guard      *node.Guard
	containers []*node.Container
	command    []string

	hung, healthy, quick, cancelled, streamed, unproved atomic.Int64
}

// shortTimeout is the time by which a kill must beat the command's end. This
// load saturates an emulated guest, where one start or kill then takes seconds.
func shortTimeout() time.Duration {
	if suite.Timeout() > time.Second {
		return 4 * suite.Timeout()
	}
	return time.Second
}

func TestStress(t *testing.T) {
	s := &stress{t: t, guard: suite.Operate(t, atTheDeadline).Guard}
	// A process that outlives its exec's kill leaves a mark, as does the end of any exec.
	s.command = []string{"sh", "-c", fmt.Sprintf("(/bin/sleep %.0f && echo >>/shared/finished && echo ok); true", 2*shortTimeout().Seconds())}
	for range stressContainers {
		s.containers = append(s.containers, suite.Pod(t, node.PodOptions{}))
	}
	timeOut := func(g *node.Guard) {
		suite.Probe{Script: "/bin/sleep 300; true"}.Run(suite.Context(t, waitTimeout), g.Client, s.containers[0]).WantTimeout(t, timeouts.RanTooLong)
	}
	timeOut(s.guard)

	s.run(suite.Count(96, 2000))
	t.Logf("%d hung, %d healthy, %d quick, %d cancelled, %d streamed beside them; %d kills left to the runtime",
		s.hung.Load(), s.healthy.Load(), s.quick.Load(), s.cancelled.Load(), s.streamed.Load(), s.unproved.Load())

	if s.unproved.Load() > 0 || strings.Contains(s.guard.Process.Log(), "left to the runtime") {
		t.Error("every hung exec should have been identified")
	}
	for _, c := range s.containers {
		suite.Eventually(t, 10*time.Second, func() error {
			if left := c.Others(); len(left) > 0 {
				return fmt.Errorf("still running: %v", left)
			}
			return nil
		})
		suite.WantZombies(t, c, 0)
	}
	if finished, whole := s.marks("finished"), int(s.healthy.Load()+s.streamed.Load()); finished != whole {
		t.Errorf("%d commands ran to their end, want %d", finished, whole)
	}
	if suite.Node.Runtime() != node.Plugin {
		// This one starts only now, as gRPC closes a connection that has been idle for half an hour.
		idle := suite.Operate(t, atTheDeadline).Guard
		timeOut(idle)
		suite.WantLeft(t, s.containers[0], 0)
		wantNoGrowth(t, idle, s.guard)
	}
}

func (s *stress) marks(name string) (n int) {
	for _, c := range s.containers {
		marks, err := os.ReadFile(filepath.Join(c.Shared, name))
		suite.Must(s.t, err)
		n += len(marks)
	}
	return n
}

func (s *stress) run(execs int) {
	var (
		sent              atomic.Int64
		workers, streamer sync.WaitGroup
	)
	done, streams := make(chan struct{}), make(chan struct{}, maxStreams)
	streamer.Go(func() {
		random := rand.New(rand.NewPCG(stressSeed, 0))
		for {
			select {
			case <-done:
				return
			case <-time.After(node.Scale(time.Duration(random.IntN(280)) * time.Millisecond)):
				c := s.containers[random.IntN(stressContainers)]
				streams <- struct{}{}
				streamer.Go(func() { s.stream(c); <-streams })
			}
		}
	})
	for w := range stressWorkers {
		workers.Go(func() {
			random := rand.New(rand.NewPCG(stressSeed, uint64(w+1)))
			for n := sent.Add(1); n <= int64(execs); n = sent.Add(1) {
				if n%int64(execs/8) == 0 {
					s.t.Logf("sending exec %d of %d, with %d streams open", n, execs, len(streams))
				}
				s.send(s.containers[w%stressContainers], random)
			}
		})
	}
	workers.Wait()
	close(done)
	streamer.Wait()
}

func (s *stress) stream(c *node.Container) {
	s.streamed.Add(1)
	if out, err := suite.Stream(suite.Context(s.t, time.Minute), suite.Node.Direct, c.ID, s.command...); err != nil || out != "ok\n" {
		s.t.Errorf("a streaming exec was harmed: %q, %v", out, err)
	}
}

func (s *stress) send(c *node.Container, random *rand.Rand) {
	ctx, cancel := context.WithTimeout(s.t.Context(), node.Scale(time.Minute))
	defer cancel()
	short := int64(shortTimeout().Seconds())
	switch kind := random.IntN(10); {
	case kind < 4:
		s.hung.Add(1)
		r := suite.Exec(ctx, s.guard.Client, c.ID, short, s.command...)
		e, ok := timeouts.FromError(r.Err)
		if !ok || e.Reason() != timeouts.RanTooLong || r.Answered.Sub(r.Sent) < shortTimeout() {
			s.t.Errorf("a hung exec: %s", r)
		} else if e.Detail.GetKill() == criguardv1.Kill_KILL_LEFT_TO_RUNTIME {
			s.unproved.Add(1)
			s.t.Logf("left to the runtime: %s", r)
		}
	case kind < 7:
		s.healthy.Add(1)
		timeout := []int64{0, 5 * short, 30 * short}[random.IntN(3)]
		if r := suite.Exec(ctx, s.guard.Client, c.ID, timeout, s.command...); !r.Passed() || string(r.Reply.GetStdout()) != "ok\n" {
			s.t.Errorf("a healthy exec: %s", r)
		}
	case kind < 9:
		s.quick.Add(1)
		if r := suite.Exec(ctx, s.guard.Client, c.ID, short, "true"); !r.Passed() {
			s.t.Errorf("a quick exec: %s", r)
		}
	default:
		s.cancelled.Add(1)
		defer time.AfterFunc(time.Duration(random.IntN(1<<random.IntN(18)))*time.Microsecond, cancel).Stop()
		if r := suite.Exec(ctx, s.guard.Client, c.ID, short, s.command...); status.Code(r.Err) != codes.Canceled {
			s.t.Errorf("a cancelled exec: %s", r)
		}
	}
}

// wantNoGrowth compares a criguard that has worked hard with one that has
// ended a single exec. It stops both, as SIGQUIT is how to list goroutines.
func wantNoGrowth(t *testing.T, idle, busy *node.Guard) {
	t.Helper()
	descriptors := func(g *node.Guard) []string {
		p, err := procfs.NewProc(g.Process.PID())
		suite.Must(t, err)
		targets, err := p.FileDescriptorTargets()
		suite.Must(t, err)
		return targets
	}
	suite.Eventually(t, 5*time.Second, func() error {
		if before, after := descriptors(idle), descriptors(busy); len(after) > len(before) {
			return fmt.Errorf("descriptors grew from %q to %q", before, after)
		}
		return nil
	})
	t.Logf("descriptors: %d idle, %d after the run", len(descriptors(idle)), len(descriptors(busy)))

	// The runtime gets a second to close the last exec that was killed.
	time.Sleep(node.Scale(time.Second))
	goroutines := func(g *node.Guard) (n int) {
		g.Process.Stop(syscall.SIGQUIT)
		for stack := range strings.SplitSeq(g.Process.Log(), "\n\n") {
			if strings.Contains(stack, "\ncreated by ") && !strings.Contains(stack, "\ncreated by runtime.") {
				n++
			}
		}
		return n
	}
	before, after := goroutines(idle), goroutines(busy)
	t.Logf("goroutines: %d idle, %d after the run", before, after)
	if before == 0 || after > before {
		t.Errorf("goroutines went from %d to %d", before, after)
	}
}
