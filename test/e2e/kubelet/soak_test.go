//go:build e2e

package kubelet_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

const (
	// Of the pods that stay, soakHung have a readiness probe that hangs.
	soakPods, soakHung = 30, 6
	soakSeed           = 2
	// lastLife is the share of the run, at its end, in which only the runtime is killed, so that a slow leak shows.
	lastLife = 0.4
)

func healthy() corev1.Container {
	live := probe(3, "sh", "-c", "echo ok | cat")
	live.PeriodSeconds = seconds(5)
	return corev1.Container{LivenessProbe: live}
}

func TestSoak(t *testing.T) {
	length, err := time.ParseDuration(os.Getenv("CRIGUARD_TEST_SOAK"))
	if err != nil {
		t.Skip("make soak runs it")
	}
	guard := suite.Operate(t, "")
	suite.Must(t, guard.Activate(suite.Context(t, waitTimeout)))
	c := startKubelet(t, startCluster(t), guard.Client)
	c.forceDelete = true
	pods := map[*pod]string{}
	for i := range soakPods {
		container := healthy()
		if i < soakHung {
			container.ReadinessProbe = probe(1, "sh", "-c", passUnlessHung)
			container.ReadinessProbe.PeriodSeconds = seconds(2)
		}
		pods[c.run(t, container, 1)] = ""
	}
	for p := range pods {
		pods[p] = containerID(p.await(t, "running", running))
	}

	ctx, cancel := context.WithTimeout(t.Context(), length)
	defer cancel()
	var churning sync.WaitGroup
	var visitors int
	var runtimeKills atomic.Int64
	churning.Go(func() {
		for ; ctx.Err() == nil; visitors++ {
			t.Run("a pod comes and goes", func(t *testing.T) { c.visit(t, &runtimeKills) })
		}
	})
	resident := disrupt(ctx, t, guard, time.Duration(lastLife*float64(length)), &runtimeKills)
	churning.Wait()

	hangs := 0
	for p := range pods {
		p.touch(t, "pass")
		hangs += len(p.read("hangs"))
	}
	for p, id := range pods {
		if s := p.await(t, "ready", ready); s.RestartCount > 0 || containerID(s) != id {
			t.Errorf("%s was restarted", p.name)
		}
	}
	// The last runs that were finishing have up to two minutes left.
	suite.Eventually(t, 3*waitTimeout, func() error {
		time.Sleep(time.Second)
		for p, id := range pods {
			if all := node.Processes(id); len(all) != 1 {
				return fmt.Errorf("%s has %v", p.name, all)
			}
		}
		if leaked := node.Named(hungChild); len(leaked) > 0 {
			return fmt.Errorf("leaked: %v", leaked)
		}
		return nil
	})
	early, late := slices.Max(resident[:len(resident)/2]), slices.Max(resident[len(resident)/2:])
	t.Logf("%d hung probes, %d pods came and went; at most %.1f MiB resident in the first half, and %.1f in the second", hangs, visitors, early, late)
	if late > 1.1*early || hangs == 0 || visitors == 0 {
		t.Error("want flat memory, under load")
	}
}

// visit runs a pod for a few seconds. Its app takes two more to shut down.
func (c *cluster) visit(t *testing.T, runtimeKills *atomic.Int64) {
	t.Helper()
	before := runtimeKills.Load()
	container := healthy()
	container.Command = []string{"sh", "-c", "trap 'sleep 2; : >/shared/done; exit' TERM; : >/shared/up; while :; do sleep 0.5; done"}
	p := c.run(t, container, int64(seconds(30)))
	id := containerID(p.await(t, "running", running))
	p.awaitFile(t, "up")
	time.Sleep(node.Scale(5 * time.Second))
	if containerID(p.await(t, "running", running)) != id {
		t.Error("it was restarted")
	}
	suite.Must(t, p.remove())
	// A stop that the runtime's own death breaks loses its grace without criguard too.
	if _, err := os.Stat(p.file("done")); err != nil && runtimeKills.Load() == before {
		t.Error("its shutdown was cut short")
	}
}

// disrupt kills criguard or the runtime every 60 to 90 s until ctx ends. It
// returns criguard's resident memory before each time, in MiB.
func disrupt(ctx context.Context, t *testing.T, guard *suite.Operated, spared time.Duration, runtimeKills *atomic.Int64) (resident []float64) {
	t.Helper()
	random := rand.New(rand.NewPCG(soakSeed, 0))
	end, _ := ctx.Deadline()
	for born := time.Now(); ; {
		select {
		case <-ctx.Done():
		case <-time.After(time.Minute + time.Duration(random.Int64N(int64(30*time.Second)))):
		}
		resident = append(resident, guard.Metric(t, "process_resident_memory_bytes")/(1<<20))
		t.Logf("criguard is %s old, with %.1f MiB resident and %.0f goroutines; %d hung commands run",
			time.Since(born).Round(time.Second), resident[len(resident)-1], guard.Metric(t, "go_goroutines"), len(node.Named(hungChild)))
		switch {
		case ctx.Err() != nil:
			return resident
		case time.Until(end) > spared && random.IntN(4) > 0:
			t.Log("killing criguard")
			suite.Must(t, guard.Crash(suite.Context(t, waitTimeout)))
			born = time.Now()
		default:
			t.Log("killing the runtime")
			runtimeKills.Add(1)
			suite.Node.KillRuntime()
			time.Sleep(time.Second)
			suite.Must(t, suite.Node.StartRuntime(suite.Context(t, waitTimeout)))
		}
	}
}
