package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
)

// burstPause, between rounds, keeps the sampling from being a load of its own.
const burstPause = 5 * time.Millisecond

// burstSize is how many probes hang at once, how often, and the targets for that.
type burstSize struct {
	probes, bursts int
	// lateLimit is zero for none.
	lateLimit time.Duration
	p99Limit  float64
}

func (b *bench) burst(ctx context.Context) error {
	return errors.Join(b.burstOf(ctx, burstSize{50, 30, 500 * time.Millisecond, 1.5}), b.burstOf(ctx, burstSize{300, 5, 0, 2}))
}

// burstOf hangs many probes at once, and times other calls meanwhile. These share
// the probes' connection, as kubelet's do.
func (b *bench) burstOf(ctx context.Context, size burstSize) error {
	pods, count := slices.Repeat(b.pods, size.probes/len(b.pods)+1)[:size.probes], b.repeats(size.bursts)
	title := fmt.Sprintf("burst of %d: ", size.probes)
	b.progress(fmt.Sprintf("Hanging %d probes at once, %d times", len(pods), count))
	// Runs finish as they do by default, but do not outlast their burst by much.
	g, err := b.startConfigured(ctx, "criguard", "exec: {childGrace: 2s}")
	if err != nil {
		return err
	}
	defer g.stop()
	if err := acquaint(ctx, g, pods); err != nil {
		return err
	}
	routes := []*route{direct(b.node.Direct), g.route}
	pairs := [][]*series{seriesOf(versionCall(b.node.Version), routes...), seriesOf(listCall(len(b.pods)), routes...)}
	others := slices.Concat(pairs...)
	if err := b.rounds(ctx, others, b.stretch(time.Second/2)); err != nil {
		return err
	}
	for _, s := range others {
		s.took = nil
	}

	var late samples
	for range count {
		more, err := b.oneBurst(ctx, g, pods, others)
		if err != nil {
			return err
		}
		late = append(late, more...)
	}

	printTable(fmt.Sprintf("Burst: %d probes hang at once with T = %s, %d times", len(pods), probeTimeout, count), [][]string{
		{"", "SAMPLES", "LEAST", "MEDIAN", "P99", "WORST"},
		{"answer after the command's start + T", strconv.Itoa(len(late)), span(slices.Min(late)), span(late.median()), span(late.p99()), span(slices.Max(late))},
	})
	if size.lateLimit > 0 {
		b.hold(title+"the latest answer after start + T", slices.Max(late).Seconds(), size.lateLimit.Seconds(), seconds)
	}
	rows := [][]string{{"CALL", "SAMPLES", "DIRECT MEDIAN", "CRIGUARD", "RATIO", "DIRECT P99", "CRIGUARD", "RATIO"}}
	for _, pair := range pairs {
		name, base, guarded := pair[0].call.name, pair[0].took, pair[1].took
		rows = append(rows, []string{
			name, strconv.Itoa(len(base)),
			span(base.median()), span(guarded.median()), times(ratio(guarded.median(), base.median())),
			span(base.p99()), span(guarded.p99()), times(ratio(guarded.p99(), base.p99())),
		})
		b.hold(title+name+", p99 to direct", ratio(guarded.p99(), base.p99()), size.p99Limit, times)
	}
	printTable("Other calls, from each burst's first request to its last answer", rows)
	return nil
}

// oneBurst samples others until the last probe is answered, and returns how late each was.
func (b *bench) oneBurst(ctx context.Context, g *guard, pods []*node.Container, others []*series) (samples, error) {
	var probes, sampler errgroup.Group
	late := make(samples, len(pods))
	for i, c := range pods {
		probes.Go(func() error {
			t, err := hangProbe(ctx, g.route, c, hang.ChildHoldsStdout.Script)
			late[i] = t.late
			return err
		})
	}
	answered := make(chan struct{})
	sampler.Go(func() error {
		for {
			if err := b.round(ctx, others); err != nil {
				return err
			}
			select {
			case <-answered:
				return nil
			case <-time.After(burstPause):
			}
		}
	})
	probeErr := probes.Wait()
	close(answered)
	if err := errors.Join(probeErr, sampler.Wait()); err != nil {
		return nil, err
	}
	return late, inParallel(ctx, len(pods), func(ctx context.Context, i int) error { return awaitEnded(ctx, pods[i]) })
}
