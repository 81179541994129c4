package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
)

const (
	fixReaping  = "Give the container a PID 1 that reaps, such as tini, or set shareProcessNamespace. Restart the pod to be rid of these."
	fixKilled   = "Fix the exec that 'criguard timeouts' names. Only PID 1 can reap a killed process that has lost its parent. " + fixReaping
	fixByRunner = " If probes that pass leave them, criguard's resident runner reaps those: rules: [{match: {namespace: %q, container: %q}, exec: {runner: resident}}]"
	fixZombies  = "Any process that ends after its parent can leave one, whether it exits or is killed. " + fixReaping

	// clockSlack allows for the rounding of start times, and for a clock that is being adjusted.
	clockSlack = time.Second
)

// checkZombies goes by their parents, as a cgroup does not list its zombies.
func (e *exam) checkZombies(ctx context.Context, w *workloads) []Finding {
	byParent := map[int][]proc.Process{}
	for _, p := range w.processes {
		if p.Exited {
			byParent[p.Parent] = append(byParent[p.Parent], p)
		}
	}
	owners, unread := w.owners(byParent)
	var timeouts []*criguardv1.Timeout
	if len(owners) > 0 {
		// Every process is a zombie for a moment.
		select {
		case <-time.After(settleTime):
		case <-ctx.Done():
			return skipped("there was no time for a second look")
		}
		timeouts = e.knownTimeouts(ctx)
	}
	killed, others := byPod{}, byPod{}
	// rules has, by pod, the one that gives a container with zombies the resident runner.
	rules := map[string]string{}
	for _, c := range w.containers {
		for _, parent := range owners[c] {
			var ours, rest []proc.Process
			for _, p := range byParent[parent] {
				switch {
				case !p.Exists():
				case killedByCriguard(p, timeouts):
					ours = append(ours, p)
				default:
					rest = append(rest, p)
				}
			}
			unreaped := fmt.Sprintf("%s[%d] has not reaped ", w.processes[parent].Name, parent)
			if len(ours) > 0 {
				killed.add(c, unreaped+count(len(ours), "zombie", "zombies")+" that criguard killed at a timeout: "+programs(ours))
			}
			if len(rest) > 0 {
				others.add(c, unreaped+count(len(rest), "zombie", "zombies")+": "+programs(rest))
				if index.IsRuncShim(c.RuntimeType) {
					rules[podName(c)] = fmt.Sprintf(fixByRunner, c.Pod.Namespace, c.Name)
				}
			}
		}
	}
	unexplained := others.findings(Warning, fixZombies)
	for i, f := range unexplained {
		unexplained[i].Fix += rules[f.Pod]
	}
	return orOK(slices.Concat(killed.findings(Warning, fixKilled), unexplained, unread.findings(Skipped, ""), w.unseen()),
		"no pod has zombies")
}

// knownTimeouts returns none if the daemon does not tell. No zombie is then put down to any cause.
func (e *exam) knownTimeouts(ctx context.Context) []*criguardv1.Timeout {
	if status, _ := e.daemon(); status == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	timeouts, _ := e.Timeouts(ctx)
	return timeouts
}

// killedByCriguard goes by the daemon's record, as a clean kill leaves an ordinary exit status.
func killedByCriguard(p proc.Process, timeouts []*criguardv1.Timeout) bool {
	started := p.Start.Time()
	return slices.ContainsFunc(timeouts, func(t *criguardv1.Timeout) bool {
		detail, answered := t.GetDetail(), t.GetTime().AsTime()
		kills := detail.GetKill() == criguardv1.Kill_KILL_COMPLETE || detail.GetKill() == criguardv1.Kill_KILL_PENDING
		return kills && t.GetMode() == criguardv1.Mode_MODE_ENFORCE &&
			// A later process may have the same pid.
			started.Before(answered.Add(clockSlack)) && started.After(answered.Add(-detail.GetElapsed().AsDuration()-clockSlack)) &&
			slices.ContainsFunc(detail.GetProcesses(), func(listed *criguardv1.Process) bool { return int(listed.GetPid()) == p.PID })
	})
}

// owners gives each parent that is in a pod to one of that pod's containers.
// unread has the containers for which that cannot be told.
func (w *workloads) owners(byParent map[int][]proc.Process) (owners map[*index.Container][]int, unread byPod) {
	owners, unread = map[*index.Container][]int{}, byPod{}
	taken, members := map[int]bool{}, map[*index.Container][]int{}
	for _, c := range w.visible() {
		pids, err := memberPIDs(c)
		if err != nil {
			unread.add(c, cannotRead(c, err))
			continue
		}
		members[c] = pids
		for parent := range byParent {
			if slices.Contains(pids, parent) {
				owners[c], taken[parent] = append(owners[c], parent), true
			}
		}
	}
	for _, c := range w.visible() {
		var failure error
		for parent := range byParent {
			if _, read := members[c]; taken[parent] || !read {
				continue
			}
			if in, err := inPodPIDs(c, parent); in {
				owners[c], taken[parent] = append(owners[c], parent), true
			} else if err != nil && !errors.Is(err, proc.ErrGone) {
				failure = err
			}
		}
		if slices.Sort(owners[c]); failure != nil {
			unread.add(c, cannotRead(c, failure))
		}
	}
	return owners, unread
}
