//go:build e2e

package operate_test

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

// TestMemoryStaysFlat compares the heap after 10,000 timeouts with that after
// 1,000, by when every bounded record is full. Each command is a new one.
func TestMemoryStaysFlat(t *testing.T) {
	if !suite.Long() {
		t.Skip("make test-long runs it")
	}
	if node.Emulated() {
		t.Skip("its timeouts would take hours in an emulated guest")
	}
	guard := suite.Operate(t, "")
	var containers []*node.Container
	for range 8 {
		// This PID 1 reaps, so that nothing but criguard can grow.
		containers = append(containers, suite.Pod(t, node.PodOptions{Script: "while :; do /bin/sleep 1000; done"}))
	}
	var sent atomic.Int64
	heapAfter := func(total int64) float64 {
		var workers sync.WaitGroup
		for _, c := range slices.Repeat(containers, 5) {
			workers.Go(func() {
				for n := sent.Add(1); n <= total; n = sent.Add(1) {
					r := suite.Exec(t.Context(), guard.Client, c.ID, 1, "sh", "-c", fmt.Sprint("/bin/sleep 300; echo ", n))
					if _, ok := timeouts.FromError(r.Err); !ok {
						t.Error(r)
					}
				}
			})
		}
		workers.Wait()
		sent.Store(total)
		time.Sleep(node.Scale(2 * time.Second))
		// Scrapes make garbage, so the least heap among many is the live one.
		least := guard.Metric(t, "go_memstats_heap_alloc_bytes")
		for range 300 {
			least = min(least, guard.Metric(t, "go_memstats_heap_alloc_bytes"))
		}
		t.Logf("after %d timeouts: heap %.2f MiB, resident %.1f MiB", guard.Status(t).GetTimeouts(),
			least/(1<<20), guard.Metric(t, "process_resident_memory_bytes")/(1<<20))
		return least
	}
	if early, late := heapAfter(1000), heapAfter(10_000); late > 1.2*early {
		t.Errorf("the heap grew %.2f times", late/early)
	}
}
