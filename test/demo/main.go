// Command demo sends hung probes to a real runtime with crictl, directly and
// through criguard, and shows what became of them.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"text/tabwriter"
	"time"

	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
)

const (
	timeoutSeconds = 1
	// crictlTimeout is how long past the timeout crictl waits. kubelet waits 2 minutes.
	crictlTimeout = 2 * time.Second
	// aftermath is how long the runtime gets to clean up before processes are counted.
	aftermath = 300 * time.Millisecond
)

type outcome struct {
	answer        string
	took          time.Duration
	left, zombies int
}

func main() {
	status, err := node.Main(node.Options{FirstRuntimeOnly: true, Progress: os.Stdout}, func(n *node.Node) int {
		if err := demo(context.Background(), n); err != nil {
			fmt.Fprintln(os.Stderr, "demo:", err)
			return 1
		}
		return 0
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
	}
	os.Exit(status)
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
		fmt.Printf("==> crictl exec --sync --timeout %d ... sh -c %q\n", timeoutSeconds, shape.Script)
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
	diagnosis, err := diagnose(ctx, n, guard)
	fmt.Println()
	if err := errors.Join(err, table.Flush()); err != nil {
		return err
	}
	fmt.Printf(`
LEFT counts the probe's processes that still run. A daemon, or the child of a probe that exited,
is spared on purpose: it may be the app.
ZOMBIES wait for a PID 1 that never reaps. Only it can reap a child that it has adopted.
"no answer" means that crictl gave up %s after the timeout; kubelet waits 2 minutes.

criguard's error for %q:
  %s

`, crictlTimeout, hang.ChildHoldsStdout.Name, diagnosis)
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
	crictl, err := n.Program("crictl")
	if err != nil {
		return outcome{}, err
	}
	start := time.Now()
	output, err := exec.CommandContext(ctx, crictl, "--runtime-endpoint", via.Endpoint(), "--timeout", crictlTimeout.String(),
		"exec", "--sync", "--timeout", fmt.Sprint(timeoutSeconds), c.ID, "sh", "-c", shape.Script).CombinedOutput()
	o := outcome{took: time.Since(start)}
	switch text := string(output); {
	case err == nil:
		o.answer = "exit 0"
	case o.took >= timeoutSeconds*time.Second+crictlTimeout:
		o.answer = "no answer"
	case strings.Contains(text, "DeadlineExceeded"):
		o.answer = "timeout"
	case strings.Contains(text, "exited with -1"):
		o.answer = "exit -1"
	default:
		return o, fmt.Errorf("crictl: %w\n%s", err, output)
	}
	time.Sleep(aftermath)
	o.left, o.zombies = len(c.Others()), len(c.Zombies())
	return o, c.Remove(ctx)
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
