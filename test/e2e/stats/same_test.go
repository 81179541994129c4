//go:build e2e

package stats_test

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

const (
	waitTimeout = 20 * time.Second
	noBudget    = "stats: {budget: 0}"
	// memorySlack is the tolerance that docs/eviction.md states.
	memorySlack = 1 << 20
)

// leaves returns a message's fields that are set, by path. A wrapped zero counts as set.
func leaves(prefix string, m protoreflect.Message, into map[string]protoreflect.Value) {
	for field, value := range m.Range {
		path := prefix + "." + string(field.Name())
		switch {
		case field.IsMap():
			for key, value := range value.Map().Range {
				into[path+"."+key.String()] = value
			}
		case field.IsList() || field.Message() == nil:
			into[path] = value
		case field.Message().Name() == "UInt64Value" || field.Message().Name() == "PsiData":
			into[path] = value.Message().Get(field.Message().Fields().Get(0))
		default:
			leaves(path, value.Message(), into)
		}
	}
}

func flatten(a answer) map[string]protoreflect.Value {
	all := map[string]protoreflect.Value{}
	for id, m := range a {
		leaves(id[:8], m.ProtoReflect(), all)
	}
	// The runtime has a rate only from its second reading, and we from ours. Both
	// count the network, like the writable layer, only now and then.
	maps.DeleteFunc(all, func(path string, _ protoreflect.Value) bool {
		return strings.HasSuffix(path, "usage_nano_cores") || strings.Contains(path, ".network.") || strings.HasSuffix(path, "writable_layer.timestamp")
	})
	return all
}

// crioMisreads are the values that CRI-O gets wrong under cgroup v1.
func crioMisreads(path string, theirs uint64) bool {
	return !suite.OnContainerd() && !node.Systemd() &&
		(strings.Contains(path, "page_faults") || strings.Contains(path, ".swap_") || theirs > 1<<62)
}

// isOfASubgroup is true of a container's pressure where containerd reads it from crun's subgroup.
// criguard reads the whole scope, and the kernel samples each group's pressure by itself.
func isOfASubgroup(path string) bool {
	return suite.OnContainerd() && suite.Node.HasSubgroups() && strings.Contains(path, ".psi.") && !strings.Contains(path, ".linux.")
}

// differences lists where ours is not as the runtime's answers before and after it.
func differences(before, ours, after answer) (found []string) {
	first, got, last := flatten(before), flatten(ours), flatten(after)
	for path := range first {
		if _, ok := got[path]; !ok {
			found = append(found, "lacks "+path)
		}
	}
	for path, value := range got {
		a, inFirst := first[path]
		b, inLast := last[path]
		number, isNumber := value.Interface().(uint64)
		switch {
		case !inFirst && strings.Contains(path, ".linux.") && !suite.OnContainerd() && !node.Systemd():
			// With the cgroupfs driver CRI-O fails to find the pod's own cgroup.
		case !inFirst || !inLast:
			found = append(found, "adds "+path)
		case strings.HasSuffix(path, ".timestamp"):
			if value.Int() < a.Int() || value.Int() > b.Int() {
				found = append(found, path+" is not between the runtime's")
			}
		case !isNumber:
			if !value.Equal(a) {
				found = append(found, fmt.Sprintf("%s is %v, not %v", path, value, a))
			}
		case strings.Contains(path, ".writable_layer.") || crioMisreads(path, a.Uint()) || isOfASubgroup(path):
		default:
			slack := 0.0
			if strings.HasSuffix(path, "_bytes") {
				slack = memorySlack
			}
			if low, high := float64(min(a.Uint(), b.Uint())), float64(max(a.Uint(), b.Uint())); math.Max(low-float64(number), float64(number)-high) > slack {
				found = append(found, fmt.Sprintf("%s is %d, not %d to %d", path, number, a.Uint(), b.Uint()))
			}
		}
	}
	slices.Sort(found)
	return found
}

// wantSame compares each call's answers, once a new criguard has heard from the runtime.
func wantSame(t *testing.T, calls map[string]call) {
	t.Helper()
	for _, kind := range []string{"container", "pod"} {
		guard := suite.Operate(t, noBudget)
		for _, name := range slices.Sorted(maps.Keys(calls)) {
			if !strings.HasPrefix(name, kind) {
				continue
			}
			// The first answer may wait for the runtime's, and the figures of a
			// container that is at work need a moment to settle.
			suite.Eventually(t, 3*time.Second, func() error {
				before, theirErr := calls[name](suite.Context(t, waitTimeout), suite.Node.Direct)
				ours, ourErr := calls[name](suite.Context(t, waitTimeout), guard.Client)
				after, _ := calls[name](suite.Context(t, waitTimeout), suite.Node.Direct)
				if strings.Contains(name, "list") && status.Code(theirErr) == codes.Unknown {
					// One stopped pod fails the whole list on containerd 1.6.
					if ourErr != nil || len(ours) == 0 {
						return fmt.Errorf("%s: want an answer in place of %w, got %v", name, theirErr, ours)
					}
					return nil
				}
				if status.Convert(theirErr).String() != status.Convert(ourErr).String() {
					return fmt.Errorf("%s: want %w, got %w", name, theirErr, ourErr)
				}
				if found := differences(before, ours, after); len(found) > 0 {
					return fmt.Errorf("%s:\n%s", name, strings.Join(found, "\n"))
				}
				return nil
			})
		}
		if guard.Status(t).GetStats().GetAnsweredByCgroups() == 0 {
			t.Error("the runtime answered every call")
		}
	}
}

func everyCall(c *node.Container) map[string]call {
	calls := map[string]call{}
	for name, id := range map[string]string{"": c.ID, ", short id": c.ID[:13], ", unknown": "nosuchid", ", no id": "", ", a pod's id": c.PodID} {
		calls["container"+name] = containerStats(id)
	}
	for name, id := range map[string]string{"": c.PodID, ", short id": c.PodID[:13], ", unknown": "nosuchid"} {
		calls["pod"+name] = podStats(id)
	}
	for name, filter := range map[string]*runtimeapi.ContainerStatsFilter{
		"all": nil, "empty": {}, "id": {Id: c.ID}, "short id": {Id: c.ID[:13]}, "unknown": {Id: "nosuchid"},
		"pod": {PodSandboxId: c.PodID[:13]}, "unknown pod": {PodSandboxId: "nosuchid"},
		"label": {LabelSelector: map[string]string{"role": "busy"}}, "other label": {LabelSelector: map[string]string{"role": "none"}},
	} {
		calls["container list, "+name] = listContainers(filter)
	}
	for name, filter := range map[string]*runtimeapi.PodSandboxStatsFilter{
		"all": nil, "id": {Id: c.PodID[:13]}, "unknown": {Id: "nosuchid"}, "label": {LabelSelector: map[string]string{"role": "busy"}},
	} {
		calls["pod list, "+name] = listPods(filter)
	}
	calls["container stream"], calls["pod stream"] = streamContainers(nil), streamPods(nil)
	calls["container stream, none"] = streamContainers(&runtimeapi.ContainerStatsFilter{Id: "nosuchid"})
	return calls
}

func TestSameAsTheRuntimeThroughALife(t *testing.T) {
	const allocation = 32 << 20
	suite.Pod(t, node.PodOptions{})
	// One criguard sees the whole life, and must keep up without asking the runtime.
	witness := suite.Operate(t, noBudget)
	seen := func(id string) *runtimeapi.ContainerStats {
		t.Helper()
		a, err := listContainers(nil)(suite.Context(t, waitTimeout), witness.Client)
		suite.Must(t, err)
		return a.container(id)
	}
	seen("")
	c := suite.Pod(t, node.PodOptions{
		Labels: map[string]string{"role": "busy"}, Annotations: map[string]string{"note": "kept"},
		Resources: &runtimeapi.LinuxContainerResources{MemoryLimitInBytes: 8 * allocation},
		Script:    "mkfifo /shared/step; read line </shared/step; head -c 33554432 /dev/zero >/dev/shm/fill; : >/shared/full; read line </shared/step",
	})
	exists := func(name string) func() error {
		return func() error {
			_, err := os.Stat(filepath.Join(c.Shared, name))
			return err
		}
	}
	step := func() { suite.Must(t, os.WriteFile(filepath.Join(c.Shared, "step"), []byte("\n"), 0)) }

	t.Run("starts", func(t *testing.T) {
		if s := seen(c.ID); s.GetMemory().GetWorkingSetBytes().GetValue() == 0 || s.GetAttributes().GetMetadata().GetName() != node.ContainerName {
			t.Errorf("a new container: %v", s)
		}
		suite.Eventually(t, waitTimeout, exists("step"))
		wantSame(t, everyCall(c))
	})
	t.Run("allocates", func(t *testing.T) {
		step()
		suite.Eventually(t, waitTimeout, exists("full"))
		// There is no rate until two readings lie far enough apart.
		var s *runtimeapi.ContainerStats
		suite.Eventually(t, waitTimeout, func() error {
			if s = seen(c.ID); s.GetCpu().GetUsageNanoCores() == nil {
				return fmt.Errorf("no CPU rate in %v", s)
			}
			return nil
		})
		if s.GetMemory().GetWorkingSetBytes().GetValue() < allocation || s.GetCpu().GetUsageNanoCores().GetValue() == 0 {
			t.Errorf("want the allocation and its CPU time, got %v", s)
		}
		wantSame(t, everyCall(c))
	})
	t.Run("exits", func(t *testing.T) {
		step()
		suite.Eventually(t, waitTimeout, func() error {
			reply, err := suite.Node.Direct.ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: c.ID})
			if reply.GetStatus().GetState() != runtimeapi.ContainerState_CONTAINER_EXITED {
				return errors.Join(err, errors.New("it still runs"))
			}
			return nil
		})
		if s := seen(c.ID); s.GetMemory() != nil || s.GetCpu() != nil {
			t.Errorf("an exited container uses nothing: %v", s)
		}
		wantSame(t, everyCall(c))
	})
	t.Run("its pod stops", func(t *testing.T) {
		_, err := suite.Node.Direct.StopPodSandbox(t.Context(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: c.PodID})
		suite.Must(t, err)
		wantSame(t, everyCall(c))
	})
	t.Run("goes", func(t *testing.T) {
		suite.Must(t, c.Remove(t.Context()))
		if s := seen(c.ID); s != nil {
			t.Errorf("a removed container: %v", s)
		}
		wantSame(t, everyCall(c))
	})
}
