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
	cmd     *exec.Cmd
	logPath string
	exited  chan struct{}
}

// Start starts the program at path. It ends with the node at the latest.
func Start(path string, args ...string) (*Process, error) {
	log, err := os.CreateTemp(Dir, filepath.Base(path)+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p := &Process{cmd: exec.CommandContext(context.Background(), path, args...), logPath: log.Name(), exited: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = log, log
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait() // ExitCode tells
	}()
	return p, nil
}

// PID returns the process's id.
func (p *Process) PID() int {
	return p.cmd.Process.Pid
}

// Signal sends sig, unless the process has exited.
func (p *Process) Signal(sig syscall.Signal) {
	_ = p.cmd.Process.Signal(sig)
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
	return p.cmd.ProcessState.ExitCode()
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
		return fmt.Errorf("%s did not come up: %w\n%s", filepath.Base(p.cmd.Path), err, p.Tail())
	}
	return nil
}
