package doctor

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/index"
)

const fixShims = "Send a stopped shim or conmon SIGCONT. For one that runs, look for a hung mount or a process in state D. With criguard in mode enforce, deleting the pod gets rid of its shim."

func checkShims(ctx context.Context, w *workloads) []Finding {
	// All at once, so that a stuck one takes none of the others' time.
	errs := make([]error, len(w.containers))
	var calls sync.WaitGroup
	for i, c := range w.containers {
		calls.Go(func() { errs[i] = askStats(ctx, w.client, c.ID) })
	}
	calls.Wait()

	stuck, unknown := byPod{}, byPod{}
	unseen := len(w.unknown)
	for i, c := range w.containers {
		// CRI-O, whose containers have no runtime type, gives stats without conmon.
		if c.Host == nil && c.RuntimeType == "" {
			unseen++
		}
		w.noteStopped(c, stuck)
		switch status.Code(errs[i]) {
		case codes.OK, codes.NotFound:
		case codes.DeadlineExceeded:
			stuck.add(c, fmt.Sprintf("container %s gives no stats in %s", c.Name, callTimeout))
		default:
			unknown.add(c, fmt.Sprintf("the stats of container %s: %v", c.Name, errs[i]))
		}
	}
	return orOK(slices.Concat(stuck.findings(Failure, fixShims), unknown.findings(Skipped, ""), unchecked(unseen)),
		"every container gives stats, and no shim or conmon is stopped")
}

// askStats keeps its deadline to itself. containerd, told of it, may answer with another error just before.
func askStats(ctx context.Context, client runtimeapi.RuntimeServiceClient, id string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	timer := time.AfterFunc(callTimeout, cancel)
	_, err := client.ContainerStats(ctx, &runtimeapi.ContainerStatsRequest{ContainerId: id})
	if !timer.Stop() && err != nil {
		return status.Error(codes.DeadlineExceeded, "no answer")
	}
	return err
}

// noteStopped is the only way to find a stuck conmon, as CRI-O gives stats without it.
func (w *workloads) noteStopped(c *index.Container, stuck byPod) {
	if c.Host == nil {
		return
	}
	if monitor := w.processes[c.Host.Monitor]; monitor.State == "T" {
		stuck.add(c, fmt.Sprintf("%s[%d] of container %s is stopped", monitor.Name, monitor.PID, c.Name))
	}
}
