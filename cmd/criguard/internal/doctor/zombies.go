package doctor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
)

const fixZombies = "Give the container a PID 1 that reaps, such as tini, or set shareProcessNamespace. " +
	"criguard does not prevent the zombies that passing probes leave. Restart the pod to be rid of these."

// checkZombies goes by their parents, as a cgroup does not list its zombies.
func checkZombies(ctx context.Context, w *workloads) []Finding {
	byParent := map[int][]proc.Process{}
	for _, p := range w.processes {
		if p.Exited {
			byParent[p.Parent] = append(byParent[p.Parent], p)
		}
	}
	owners := w.owners(byParent)
	if len(owners) > 0 {
		// Every process is a zombie for a moment.
		select {
		case <-time.After(settleTime):
		case <-ctx.Done():
			return skipped("there was no time for a second look")
		}
	}
	found := byPod{}
	for _, c := range w.containers {
		for _, parent := range owners[c] {
			if zombies := slices.DeleteFunc(byParent[parent], reaped); len(zombies) > 0 {
				found.add(c, fmt.Sprintf("%s[%d] has not reaped %s: %s",
					w.processes[parent].Name, parent, count(len(zombies), "zombie", "zombies"), programs(zombies)))
			}
		}
	}
	return orOK(found.findings(Warning, fixZombies), "no pod has zombies")
}

// owners gives each parent that is in a pod to one of that pod's containers.
func (w *workloads) owners(byParent map[int][]proc.Process) map[*index.Container][]int {
	owners, taken := map[*index.Container][]int{}, map[int]bool{}
	for _, c := range w.visible() {
		// The check of leaks reports a cgroup that cannot be read.
		pids, _ := c.Host.Cgroup.PIDs()
		for parent := range byParent {
			if !taken[parent] && (slices.Contains(pids, parent) || inPodPIDs(c, parent)) {
				owners[c], taken[parent] = append(owners[c], parent), true
			}
		}
		slices.Sort(owners[c])
	}
	return owners
}

func reaped(p proc.Process) bool {
	now, err := proc.Read(p.PID)
	return err != nil || now.ID != p.ID
}
