package node

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

const tailLines = 15

// Process is a daemon on the node, with its output in a file.
type Process struct {
	name    string
	process *os.Process
	logPath string
	// exited is closed once state is set.
	exited chan struct{}
	state  *os.ProcessState
}

// Start starts the program at path. It ends with the node at the latest.
func Start(path string, args ...string) (*Process, error) {
	return start(exec.CommandContext(context.Background(), path, args...))
}

func start(cmd *exec.Cmd) (*Process, error) {
	name := filepath.Base(cmd.Path)
	log, err := os.CreateTemp(Dir, name+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return watch(name, cmd.Process, log.Name()), nil
}

func watch(name string, process *os.Process, logPath string) *Process {
	p := &Process{name: name, process: process, logPath: logPath, exited: make(chan struct{})}
	go func() {
		defer close(p.exited)
		p.state, _ = process.Wait() // ExitCode tells
	}()
	return p
}

// PID returns the process's id.
func (p *Process) PID() int {
	return p.process.Pid
}

// Signal sends sig, unless the process has exited.
func (p *Process) Signal(sig syscall.Signal) {
	_ = p.process.Signal(sig)
}

// Stop sends sig and waits for the process to exit.
func (p *Process) Stop(sig syscall.Signal) {
	p.Signal(sig)
	<-p.exited
}

// Exited is closed once the process has exited.
func (p *Process) Exited() <-chan struct{} {
	return p.exited
}

// ExitCode waits for the process to exit. It is -1 after a signal.
func (p *Process) ExitCode() int {
	<-p.exited
	return p.state.ExitCode()
}

// Log returns all that the process has printed.
func (p *Process) Log() string {
	data, _ := os.ReadFile(p.logPath)
	return string(data)
}

// Tail returns the end of Log.
func (p *Process) Tail() string {
	lines := strings.Split(strings.TrimSpace(p.Log()), "\n")
	return strings.Join(lines[max(0, len(lines)-tailLines):], "\n")
}

// AwaitReady is [Await] that gives up when the process exits, and then shows its log.
func (p *Process) AwaitReady(ctx context.Context, ready func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-p.exited:
			cancel()
		case <-ctx.Done():
		}
	}()
	if err := Await(ctx, func() error { return ready(ctx) }); err != nil {
		return fmt.Errorf("%s did not come up: %w\n%s", p.name, err, p.Tail())
	}
	return nil
}
