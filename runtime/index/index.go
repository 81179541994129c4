// Package index maps a container id to the container's pod and processes. It
// asks the runtime on first use, so it knows containers that are older than it.
package index

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/cgroup"
)

const (
	// describeTimeout bounds a lookup that its caller has stopped waiting for.
	describeTimeout = 30 * time.Second
	// An entry is dropped once it has gone unused for this long.
	idleTimeout = 10 * time.Minute
)

// ErrNotRunning means that the container exists but does not run.
var ErrNotRunning = errors.New("not running")

// Index is safe for concurrent use.
type Index struct {
	runtime runtimeapi.RuntimeServiceClient
	mounts  cgroup.Mounts
	lookups singleflight.Group

	mu      sync.Mutex
	entries map[string]*entry
	swept   time.Time
}

type entry struct {
	container *Container
	used      time.Time
}

// New returns an empty index.
func New(runtime runtimeapi.RuntimeServiceClient, mounts cgroup.Mounts) *Index {
	return &Index{runtime: runtime, mounts: mounts, entries: map[string]*entry{}}
}

// Lookup returns the container with the given id, which the runtime may
// accept abbreviated. A container that was found once may have stopped since.
// If ctx ends first, the lookup goes on for the next caller's sake.
func (x *Index) Lookup(ctx context.Context, id string) (*Container, error) {
	if c := x.cached(id); c != nil {
		return c, nil
	}
	result := x.lookups.DoChan(id, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), describeTimeout)
		defer cancel()
		c, err := x.describe(ctx, id)
		if err == nil {
			x.store(c)
		}
		return c, err
	})
	select {
	case r := <-result:
		if c, ok := r.Val.(*Container); ok && c != nil {
			return c, nil
		}
		return nil, fmt.Errorf("look up container: %w", r.Err)
	case <-ctx.Done():
		return nil, fmt.Errorf("look up container: %w", ctx.Err())
	}
}

func (x *Index) cached(id string) *Container {
	x.mu.Lock()
	defer x.mu.Unlock()
	e, ok := x.entries[id]
	if !ok {
		return nil
	}
	e.used = time.Now()
	return e.container
}

// store keys by full id only: what an abbreviation means can change.
func (x *Index) store(c *Container) {
	x.mu.Lock()
	defer x.mu.Unlock()
	now := time.Now()
	if now.Sub(x.swept) > idleTimeout {
		x.swept = now
		maps.DeleteFunc(x.entries, func(_ string, e *entry) bool { return now.Sub(e.used) > idleTimeout })
	}
	x.entries[c.ID] = &entry{container: c, used: now}
}
