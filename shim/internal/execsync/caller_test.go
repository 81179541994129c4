package execsync

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/internal/proxy"
	"github.com/criguard/criguard/timeouts"
)

// answer is what a caller got.
type answer struct {
	t *testing.T
	*runtimeapi.ExecSyncResponse
	err  error
	took time.Duration
}

func (w *world) encode(id string, seconds int64, command ...string) []byte {
	raw, err := proto.Marshal(&runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: command, Timeout: seconds})
	if err != nil {
		w.t.Fatal(err)
	}
	return raw
}

func (w *world) await(waits time.Duration, handle func(context.Context) proxy.Reply) answer {
	ctx, cancel := context.WithTimeout(w.t.Context(), waits)
	defer cancel()
	sent := time.Now()
	reply := handle(ctx)
	a := answer{t: w.t, ExecSyncResponse: &runtimeapi.ExecSyncResponse{}, err: reply.Err, took: time.Since(sent)}
	if !w.realTime {
		// The outcome is recorded after the answer.
		synctest.Wait()
	}
	if err := proto.Unmarshal(reply.Body(), a.ExecSyncResponse); err != nil {
		w.t.Error(err)
	}
	return a
}

func (w *world) send(waits time.Duration, raw []byte) answer {
	return w.await(waits, func(ctx context.Context) proxy.Reply { return w.Handle(ctx, raw, w.forward) })
}

// probe sends what kubelet would for a probe with a timeout of one second.
func (w *world) probe() answer {
	return w.send(kubeletWaits, w.encode("c1", 1, "check", "--password=secret"))
}

func (w *world) hook() answer {
	return w.send(time.Hour, w.encode("c1", 0, "hook"))
}

func (a answer) wantOutput(stdout string) answer {
	a.t.Helper()
	if a.err != nil || string(a.GetStdout()) != stdout {
		a.t.Fatalf("want %q, got %v, %v", stdout, a.ExecSyncResponse, a.err)
	}
	return a
}

func (a answer) wantCode(code codes.Code) answer {
	a.t.Helper()
	if _, typed := timeouts.FromError(a.err); typed || status.Code(a.err) != code {
		a.t.Fatalf("want a plain %s, got %v", code, a.err)
	}
	return a
}

func (a answer) wantTimeout(reason timeouts.Reason) answer {
	a.t.Helper()
	if e, ok := timeouts.FromError(a.err); !ok || e.Reason() != reason {
		a.t.Fatalf("want %s, got %v, %v", reason, a.ExecSyncResponse, a.err)
	}
	return a
}

func (a answer) detail() *criguardv1.ExecTimeout {
	e, _ := timeouts.FromError(a.err)
	return e.Detail
}

func (a answer) after(want time.Duration) answer {
	a.t.Helper()
	if a.took != want {
		a.t.Errorf("answered after %s, want %s", a.took, want)
	}
	return a
}

// settle lets what outlives a call go on for that long.
func settle(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
