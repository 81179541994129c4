// Command demo sends hung probes to a real runtime, directly and through
// criguard, and shows what became of them.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
)

const (
	timeoutSeconds = 1
	// callTimeout is crictl's for such a probe. kubelet's is 2 minutes.
	callTimeout = 3 * time.Second

	passed, unanswered = "exit 0", "no answer"
	// aftermath is how long the runtime gets to clean up before processes are counted.
	aftermath = 300 * time.Millisecond
)

type outcome struct {
	answer        string
	took          time.Duration
	left, zombies int
}

func main() {
	code, err := node.Main(node.Options{FirstRuntimeOnly: true, Progress: os.Stdout}, func(n *node.Node) int {
		if err := demo(context.Background(), n); err != nil {
			fmt.Fprintln(os.Stderr, "demo:", err)
			return 1
		}
		return 0
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
	}
	os.Exit(code)
}

func demo(ctx context.Context, n *node.Node) error {
	fmt.Println("==> Starting criguard in front of", n.Version)
	guard, err := n.StartGuard(ctx)
	if err != nil {
		return err
	}
	defer guard.Stop()

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "PROBE\tDIRECT\tTIME\tLEFT\tZOMBIES\t| THROUGH CRIGUARD\tTIME\tLEFT\tZOMBIES")
	for _, shape := range append(hang.Shapes(), hang.HeldReply) {
		fmt.Printf("==> Probing with sh -c %q\n", shape.Script)
		var (
			direct, guarded outcome
			both            errgroup.Group
		)
		both.Go(func() (err error) { direct, err = probe(ctx, n, n.Direct, shape); return err })
		both.Go(func() (err error) { guarded, err = probe(ctx, n, guard.Client, shape); return err })
		if err := both.Wait(); err != nil {
			return err
		}
		fmt.Fprintf(table, "%s\t%s\t| %s\n", shape.Name, direct, guarded)
	}
	fmt.Println("==> Probing with a script that is slow once, and holds a lock")
	released, err := releasesLock(ctx, n, guard.Client)
	if err != nil {
		return err
	}
	fmt.Println("==> Freezing an app")
	var (
		direct, guarded string
		both            errgroup.Group
	)
	both.Go(func() (err error) { direct, err = freeze(ctx, n, n.Direct); return err })
	both.Go(func() (err error) { guarded, err = freeze(ctx, n, guard.Client); return err })
	diagnosis, err := diagnose(ctx, n, guard)
	if err := errors.Join(err, both.Wait()); err != nil {
		return err
	}
	fmt.Printf(`
An app freezes. The demo plays kubelet, with a %d s timeout, a %.0f s period and a threshold of %d.
  directly:          %s
  through criguard:  %s

A script takes a lock, and runs past its timeout.
  through criguard:  %s

`, timeoutSeconds, period.Seconds(), failureThreshold, direct, guarded, released)
	if err := table.Flush(); err != nil {
		return err
	}
	fmt.Printf(`
LEFT counts the probe's processes that still run once the caller's time is up. Until then criguard lets
them finish. A daemon, or the child of a probe that exited, is spared on purpose: it may be the app.
ZOMBIES wait for a PID 1 that never reaps. Only it can reap a child that it has adopted.
"no answer" means that the demo gave up after %s; kubelet waits 2 minutes.

criguard's error for %q:
  %s

`, callTimeout, hang.ChildHoldsStdout.Name, diagnosis)
	return nil
}

func (o outcome) String() string {
	return fmt.Sprintf("%s\t%.2fs\t%d\t%d", o.answer, o.took.Seconds(), o.left, o.zombies)
}

// probe runs shape in a new container.
func probe(ctx context.Context, n *node.Node, via *node.Client, shape hang.Shape) (outcome, error) {
	c, err := n.RunPod(ctx, node.PodOptions{})
	if err != nil {
		return outcome{}, err
	}
	start := time.Now()
	answer, err := send(ctx, via, c, shape.Script, callTimeout)
	o := outcome{answer: answer, took: time.Since(start)}
	if err != nil {
		return o, err
	}
	// A child may finish for as long as the caller would have waited.
	time.Sleep(time.Until(start.Add(callTimeout + aftermath)))
	o.left, o.zombies = len(c.Others()), len(c.Zombies())
	return o, c.Remove(ctx)
}

// send runs a script as a probe, and gives up on the answer after wait.
func send(ctx context.Context, via *node.Client, c *node.Container, script string, wait time.Duration) (answer string, err error) {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	sent := time.Now()
	reply, err := via.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Cmd: []string{"sh", "-c", script}, Timeout: timeoutSeconds})
	switch status.Code(err) {
	case codes.OK:
		return fmt.Sprint("exit ", reply.GetExitCode()), nil
	case codes.DeadlineExceeded, codes.Canceled:
		if time.Since(sent) > wait-aftermath/3 {
			return unanswered, nil
		}
		return "timeout", nil
	default:
		return "", err
	}
}

func diagnose(ctx context.Context, n *node.Node, guard *node.Guard) (string, error) {
	c, err := n.RunPod(ctx, node.PodOptions{})
	if err != nil {
		return "", err
	}
	_, answer := guard.ExecSync(ctx, &runtimeapi.ExecSyncRequest{
		ContainerId: c.ID, Cmd: []string{"sh", "-c", hang.ChildHoldsStdout.Script}, Timeout: timeoutSeconds,
	})
	return fmt.Sprint(answer), c.Remove(ctx)
}

// releasesLock says what becomes of a script that would have finished under the runtime alone.
func releasesLock(ctx context.Context, n *node.Node, via *node.Client) (string, error) {
	const script = "(mkdir /tmp/lock || exit 1; [ -e /tmp/warm ] || /bin/sleep 1.5; touch /tmp/warm; rmdir /tmp/lock); exit $?"
	c, err := n.RunPod(ctx, node.PodOptions{})
	if err != nil {
		return "", err
	}
	first, firstErr := send(ctx, via, c, script, callTimeout)
	time.Sleep(time.Second)
	second, secondErr := send(ctx, via, c, script, callTimeout)
	return fmt.Sprintf("its first run is a %s, and the next gives %s", first, second), errors.Join(firstErr, secondErr, c.Remove(ctx))
}
