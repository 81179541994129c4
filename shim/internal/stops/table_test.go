package stops

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/internal/proxy"
)

// slowIndex fails its first lookup.
type slowIndex struct {
	asked atomic.Bool
}

func (x *slowIndex) Lookup(_ context.Context, id string) (*index.Container, error) {
	if !x.asked.Swap(true) {
		return nil, errors.New("the runtime is away")
	}
	return &index.Container{ID: id}, nil
}

func encode(t *testing.T, request proto.Message) []byte {
	t.Helper()
	raw, err := proto.Marshal(request)
	if err != nil {
		t.Fatal(err)
	}
	return raw
}

func TestAStopIsInTheTableUntilItIsAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table, raw := NewTable(&slowIndex{}), encode(t, &runtimeapi.StopContainerRequest{ContainerId: "app", Timeout: 30})
		var order []string
		reader := func(name string) Reader {
			return func(ctx context.Context, stop *Stop, forward proxy.Forward) proxy.Reply {
				order = append(order, name)
				return forward(ctx, stop.Request)
			}
		}
		var stop *Stop
		table.Handler(OfContainer, reader("first"), reader("second"))(t.Context(), raw, func(ctx context.Context, got []byte) proxy.Reply {
			stop = table.InFlight()[0]
			if _, known := stop.Container(); known || !bytes.Equal(got, raw) || stop.Grace() != 30*time.Second {
				t.Errorf("the call has waited for its lookup, or has changed: %+v", stop)
			}
			if c := stop.AwaitContainer(ctx); c == nil || time.Since(stop.Asked) != lookupRetry {
				t.Errorf("got %v after %s", c, time.Since(stop.Asked))
			}
			table.Shorten("app", 2*time.Second)
			table.Shorten("app", time.Hour)
			table.Shorten("other", 0)
			return proxy.Reply{}
		})
		if !slices.Equal(order, []string{"first", "second"}) || stop.Grace() != 2*time.Second {
			t.Errorf("got the readers %v, and a grace of %s", order, stop.Grace())
		}
		if len(table.InFlight()) > 0 || !clock.IsClosed(stop.Answered()) {
			t.Error("the stop has outlived its call")
		}
		if !bytes.Equal(stop.Final, encode(t, &runtimeapi.StopContainerRequest{ContainerId: "app"})) {
			t.Errorf("the final request is %q", stop.Final)
		}
	})
}

func TestWhatIsNoStopIsOnlyForwarded(t *testing.T) {
	for name, test := range map[string]struct {
		kind Kind
		raw  []byte
	}{
		"malformed": {OfContainer, []byte{0xff}},
		"no id":     {OfSandbox, nil},
		"a probe":   {OfHook, encode(t, &runtimeapi.ExecSyncRequest{ContainerId: "app", Timeout: 1})},
	} {
		table, forwarded := NewTable(nil), false
		table.Handler(test.kind, nil)(t.Context(), test.raw, func(_ context.Context, got []byte) proxy.Reply {
			forwarded = bytes.Equal(got, test.raw) && len(table.InFlight()) == 0
			return proxy.Reply{}
		})
		if !forwarded {
			t.Errorf("%s: it was not", name)
		}
	}
}

func TestASandboxsStopCountsForItsCallerAndForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(nil)
		kubelet, operator := proxy.Upstreams{}.TagConn(t.Context(), nil), proxy.Upstreams{}.TagConn(t.Context(), nil)
		table.Handler(OfSandbox)(operator, encode(t, &runtimeapi.StopPodSandboxRequest{PodSandboxId: "pod"}),
			func(context.Context, []byte) proxy.Reply { return proxy.Reply{Err: errors.New("stuck")} })
		asked := func(caller context.Context) bool {
			return table.SandboxAsked(&Stop{caller: proxy.CallerOf(caller)}, "pod")
		}
		if !asked(operator) || asked(kubelet) {
			t.Error("want it to count for the operator alone")
		}
		time.Sleep(2 * sandboxMemory)
		if asked(operator) {
			t.Error("it counts for good")
		}
	})
}
