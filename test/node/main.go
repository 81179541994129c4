package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
)

const (
	envStage = "CRIGUARD_NODE_STAGE"
	envPlan  = "CRIGUARD_NODE_PLAN"

	stageInit    = "init"
	stagePayload = "payload"

	statusInterrupted = 130
)

// Options configure [Main].
type Options struct {
	// FirstRuntimeOnly runs one node, instead of one for each runtime.
	FirstRuntimeOnly bool
	// WholeGuest makes the guest itself the node, with no namespaces or private
	// directories, so that systemd's units are on it too. Elsewhere there is no node.
	WholeGuest bool
	// Progress is told of each step of the set-up. It may be nil.
	Progress io.Writer
}

func (o Options) progress(format string, args ...any) {
	if o.Progress != nil {
		fmt.Fprintf(o.Progress, "==> "+format+"\n", args...)
	}
}

// Main calls payload on a new node for each runtime, and returns the first
// status that is not zero. It runs the calling binary again with the same
// arguments, so it must be called at the start of main or TestMain.
func Main(opts Options, payload func(*Node) int) (status int, err error) {
	if opts.WholeGuest && !Systemd() {
		return 1, ErrNotGuest
	}
	stage := os.Getenv(envStage)
	if stage == "" {
		return runHost(opts)
	}
	var p plan
	if err := json.Unmarshal([]byte(os.Getenv(envPlan)), &p); err != nil {
		return 1, fmt.Errorf("%s: %w", envPlan, err)
	}
	if stage == stageInit {
		return runInit(opts, p)
	}
	return runPayload(opts, p, payload)
}

func runHost(opts Options) (int, error) {
	if os.Geteuid() != 0 {
		return 1, fmt.Errorf("%w: it needs root", ErrUnavailable)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	defer stop()
	opts.progress("Building criguard")
	tools, err := findTools(ctx)
	if err != nil {
		return 1, err
	}
	plans, err := findPlans(tools)
	if err != nil {
		return 1, err
	}
	if opts.FirstRuntimeOnly {
		plans = plans[:1]
	}

	worst := 0
	for _, p := range plans {
		opts.progress("Creating a throwaway node for %s", p.Runtime)
		status, err := runNode(ctx, opts, p)
		if err != nil {
			return 1, err
		}
		opts.progress("Removed the node")
		if ctx.Err() != nil {
			return statusInterrupted, nil
		}
		if worst == 0 {
			worst = status
		}
	}
	return worst, nil
}

// runNode ends the node by killing its PID 1, which takes every other process
// and with them every mount.
func runNode(ctx context.Context, opts Options, p plan) (status int, err error) {
	tree, err := newCgroupTree()
	if err != nil {
		return 1, err
	}
	defer func() { err = errors.Join(err, tree.remove()) }()
	p.Cgroup = tree.name

	// The parent-death signal is tied to the thread that forks.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd, err := stageCommand(ctx, stageInit, p)
	if err != nil {
		return 1, err
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC,
		Pdeathsig:  syscall.SIGKILL,
		// Ctrl-C is for this stage to handle.
		Setsid: true,
	}
	if !Systemd() {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWPID
	}
	if opts.WholeGuest {
		cmd.SysProcAttr.Cloneflags = 0
	}
	cmd.Cancel = func() error {
		defer tree.thaw()
		return cmd.Process.Kill()
	}
	if err := cmd.Run(); cmd.ProcessState == nil {
		return 1, fmt.Errorf("%w: create its namespaces: %w", ErrUnavailable, err)
	}
	return cmd.ProcessState.ExitCode(), nil
}

func stageCommand(ctx context.Context, stage string, p plan) (*exec.Cmd, error) {
	encoded, err := json.Marshal(p)
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, "/proc/self/exe", os.Args[1:]...)
	cmd.Args[0] = os.Args[0]
	cmd.Env = append(os.Environ(), envStage+"="+stage, envPlan+"="+string(encoded))
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd, nil
}
