// Package crio follows execs under CRI-O, which runs each ExecSync under a
// conmon of its own. That conmon's arguments hold the container's id and the
// timeout, so a timeout that is unique in the container names the call.
package crio

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"

	"github.com/criguard/criguard/runtime/execwatch"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
)

// RuntimeName is how CRI-O names itself in a CRI Version reply.
const RuntimeName = "cri-o"

// EndpointSuffix is the ending by which kubelet tells CRI-O, when it picks its source of stats.
const EndpointSuffix = "run/crio/crio.sock"

// Watcher is an [execwatch.Watcher]. Its zero value is ready to use.
type Watcher struct {
	mu sync.Mutex
	// timeouts holds those of each container's calls in flight.
	timeouts map[string][]int64
}

// Admit never holds a call back.
func (w *Watcher) Admit(_ context.Context, r execwatch.Request) (execwatch.Call, error) {
	id, host := r.Container.ID, r.Container.Host
	if host == nil {
		return nil, fmt.Errorf("%w: the container's processes cannot be seen", execwatch.ErrUnwatchable)
	}
	if args, err := proc.Args(host.Monitor); err != nil || parseArgs(args).container != id {
		return nil, fmt.Errorf("%w: the container does not run under conmon", execwatch.ErrUnwatchable)
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	timeout := r.Forwarded(func(t int64) bool { return slices.Contains(w.timeouts[id], t) })
	if w.timeouts == nil {
		w.timeouts = map[string][]int64{}
	}
	w.timeouts[id] = append(w.timeouts[id], timeout)
	c := &call{watcher: w, target: r.Container, timeout: timeout, notBefore: proc.Now()}
	c.startSampling()
	if r.Note != nil {
		r.Note(execwatch.Trail{NotBefore: c.notBefore, Key: strconv.FormatInt(timeout, 10)})
	}
	return c, nil
}

// Recover finds the call's conmon as any call does, since CRI-O lets it run on.
// One that is younger than this process may be of a call of ours.
func (w *Watcher) Recover(_ context.Context, c *index.Container, t execwatch.Trail) execwatch.Leftover {
	timeout, err := strconv.ParseInt(t.Key, 10, 64)
	self, selfErr := proc.Read(os.Getpid())
	if err != nil || selfErr != nil {
		return nil
	}
	return &call{target: c, timeout: timeout, notBefore: t.NotBefore, notAfter: self.Start}
}

func (w *Watcher) release(id string, timeout int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	i := slices.Index(w.timeouts[id], timeout)
	if w.timeouts[id] = slices.Delete(w.timeouts[id], i, i+1); len(w.timeouts[id]) == 0 {
		delete(w.timeouts, id)
	}
}
