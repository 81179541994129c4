package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"
)

const (
	bystanders = 5000
	// killRounds is for each of the two halves of a node's samples.
	killRounds = 3
	// killSettle lets criguard finish with an exec whose processes have gone.
	killSettle = 30 * time.Millisecond
)

var execSizes = []int{1, 10, 100}

// killCosts are those of the timeouts of one size of exec.
type killCosts struct {
	cpu, late samples
}

// kill times one timeout after another. The plain node's come before and after
// the crowded node's, so that a drift of the machine cancels out.
func (b *bench) kill(ctx context.Context) error {
	b.progress("Timing kills on the plain node")
	g, err := b.startConfigured(ctx, "criguard", "exec: {childGrace: 0}")
	if err != nil {
		return err
	}
	defer g.stop()
	if err := acquaint(ctx, g, b.pods[:len(execSizes)]); err != nil {
		return err
	}
	// The first kill finds out what the kernel allows.
	if err := b.oneKill(ctx, g, 0, &killCosts{}); err != nil {
		return err
	}
	plain, crowded := make([]killCosts, len(execSizes)), make([]killCosts, len(execSizes))
	rounds := b.repeats(killRounds)
	if err := b.kills(ctx, g, rounds, plain); err != nil {
		return err
	}

	b.progress(fmt.Sprintf("Timing kills beside %d sleeping processes", bystanders))
	others, err := startCrowd(ctx, bystanders, func(int) []string { return []string{"sleep", forever} })
	if err != nil {
		return err
	}
	err = b.kills(ctx, g, 2*rounds, crowded)
	for i := range others {
		err = errors.Join(err, others.sleeps(i))
	}
	if others.end(); err != nil {
		return err
	}

	b.progress("Timing kills on the plain node again")
	if err := b.kills(ctx, g, rounds, plain); err != nil {
		return err
	}
	b.reportKills(plain, crowded)
	return nil
}

func (b *bench) kills(ctx context.Context, g *guard, rounds int, costs []killCosts) error {
	for range rounds {
		for _, size := range b.order.Perm(len(execSizes)) {
			if err := b.oneKill(ctx, g, size, &costs[size]); err != nil {
				return err
			}
		}
	}
	return nil
}

// oneKill hangs an exec of execSizes[size], in a container that only that size uses.
func (b *bench) oneKill(ctx context.Context, g *guard, size int, costs *killCosts) error {
	before, err := cpuTime(g.proxy.PID())
	if err != nil {
		return err
	}
	t, err := hangProbe(ctx, g.route, b.pods[size], hungScript(execSizes[size]))
	if err != nil {
		return err
	}
	// An answer that did not wait for the search counts none.
	if found := int(t.detail.GetProcessCount()); found != 0 && found != execSizes[size] {
		return fmt.Errorf("criguard found %d processes of an exec of %d", found, execSizes[size])
	}
	if err := awaitEnded(ctx, b.pods[size]); err != nil {
		return err
	}
	time.Sleep(killSettle)
	after, err := cpuTime(g.proxy.PID())
	costs.cpu, costs.late = append(costs.cpu, after-before), append(costs.late, t.late)
	return err
}

func (b *bench) reportKills(plain, crowded []killCosts) {
	rows := [][]string{{"PROCESSES", "NODE", "SAMPLES", "CPU MEDIAN", "TO PLAIN", "PER PROCESS", "CPU MEAN", "LATE MEDIAN", "TO PLAIN", "WORST"}}
	for i, size := range execSizes {
		row := func(c killCosts, processes, node, cpuRatio, lateRatio string) []string {
			return []string{
				processes, node, strconv.Itoa(len(c.cpu)), span(c.cpu.median()), cpuRatio, span(c.cpu.median() / time.Duration(size)),
				span(c.cpu.mean()), span(c.late.median()), lateRatio, span(slices.Max(c.late)),
			}
		}
		cpu, late := ratio(crowded[i].cpu.median(), plain[i].cpu.median()), ratio(crowded[i].late.median(), plain[i].late.median())
		rows = append(rows,
			row(plain[i], strconv.Itoa(size), "plain", "-", "-"),
			row(crowded[i], "", fmt.Sprintf("+%d processes", bystanders), times(cpu), times(late)))
		b.hold(fmt.Sprintf("kill: an exec of %d, CPU with %d other processes to without", size, bystanders), cpu, flat, times)
	}
	printTable(fmt.Sprintf("Kills: the cost of one timeout, with %d pods", len(b.pods)), rows,
		"CPU is criguard's, from the request until the processes have gone. Its periodic work falls in some",
		"samples, so it shows in the mean more than in the median. LATE is the answer after the command's start + T.")
}
