package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	loudProbes = 10
	loudBytes  = 15 << 20
	// giveBackTime is how long after the replies the memory is read again.
	giveBackTime = 10 * time.Second
)

// output measures the memory for the output of probes that all finish at once.
func (b *bench) output(ctx context.Context) error {
	b.progress(fmt.Sprintf("Running %d probes that print %s each", loudProbes, mib(loudBytes)))
	g, err := b.startGuard(ctx)
	if err != nil {
		return err
	}
	defer g.stop()
	before, err := g.usage()
	if err != nil {
		return err
	}
	var probes errgroup.Group
	for i := range loudProbes {
		probes.Go(func() error {
			reply, err := g.ExecSync(ctx, &runtimeapi.ExecSyncRequest{
				ContainerId: b.pods[i%len(b.pods)].ID, Cmd: []string{"sh", "-c", "head -c " + strconv.Itoa(loudBytes) + " /dev/zero; sleep 2"}, Timeout: 60,
			})
			if err == nil && len(reply.GetStdout()) != loudBytes {
				return fmt.Errorf("got %d bytes of output, want %d", len(reply.GetStdout()), loudBytes)
			}
			return err
		})
	}
	if err := probes.Wait(); err != nil {
		return err
	}
	time.Sleep(giveBackTime)
	after, err := g.usage()
	if err != nil {
		return err
	}
	const kept = loudProbes * loudBytes
	printTable("Output: criguard's resident memory", [][]string{
		{"OUTPUT", "BEFORE", "PEAK", giveBackTime.String() + " LATER"},
		{mib(kept), mib(before.resident), mib(after.peak), mib(after.resident)},
	})
	b.hold("output: memory to bytes kept", (after.peak-before.resident)/kept, 2, times)
	b.hold("output: memory not given back", (after.resident-before.resident)/kept, 0.1, percent)
	return nil
}
