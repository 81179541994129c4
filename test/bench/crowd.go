package main

import (
	"context"
	"fmt"
	"os/exec"

	"github.com/prometheus/procfs"

	"github.com/criguard/criguard/test/node"
)

const (
	forever = "2147483647"
	// sleeperMemory is a generous guess at what one takes, with the kernel's part.
	sleeperMemory = 512 << 10
)

// crowd is sleeping processes that the benchmark has started.
type crowd []*exec.Cmd

// startCrowd starts n processes, and returns once each has become a sleep and sleeps.
func startCrowd(ctx context.Context, n int, command func(i int) []string) (crowd, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, err
	}
	memory, err := proc.Meminfo()
	if err != nil {
		return nil, err
	}
	if need, have := float64(n)*sleeperMemory, float64(*memory.MemAvailableBytes); need > have/2 {
		return nil, fmt.Errorf("%d sleeping processes may need %s, which is over half of the %s available", n, mib(need), mib(have))
	}
	var c crowd
	for i := range n {
		args := command(i)
		// A context that can end would cost a goroutine for each.
		cmd := exec.CommandContext(context.WithoutCancel(ctx), args[0], args[1:]...)
		if err := cmd.Start(); err != nil {
			c.end()
			return nil, err
		}
		c = append(c, cmd)
	}
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	for i := range c {
		if err := node.Await(ctx, func() error { return c.sleeps(i) }); err != nil {
			c.end()
			return nil, err
		}
	}
	return c, nil
}

func (c crowd) pid(i int) int {
	return c[i].Process.Pid
}

func (c crowd) sleeps(i int) error {
	p, err := procfs.NewProc(c.pid(i))
	if err != nil {
		return err
	}
	stat, err := p.Stat()
	if err == nil && (stat.Comm != "sleep" || stat.State != "S") {
		return fmt.Errorf("process %d is %s in state %s, want a sleeping sleep", p.PID, stat.Comm, stat.State)
	}
	return err
}

func (c crowd) end() {
	// One that has exited is what is wanted, and so is the error of one that was killed.
	for _, cmd := range c {
		_ = cmd.Process.Kill()
	}
	for _, cmd := range c {
		_ = cmd.Wait()
	}
}
