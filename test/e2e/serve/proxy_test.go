//go:build e2e

package serve_test

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/hang"
	"github.com/criguard/criguard/test/node"
	"github.com/criguard/criguard/timeouts"
)

func TestStartsBeforeTheRuntimeAndFollowsIt(t *testing.T) {
	suite.NeedDaemon(t)
	c := suite.Pod(t, node.PodOptions{})
	suite.Node.KillRuntime()
	suite.AwaitLog(t, waitTimeout, serve(t), "waiting for the runtime")
	client := connect(t, defaultSocket)

	// The second absence is long enough for any back-off to grow.
	for _, absence := range []time.Duration{0, time.Duration(suite.Count(3, 30)) * time.Second} {
		time.Sleep(absence)
		if err := version(suite.Context(t, time.Second), client); status.Code(err) != codes.Unavailable {
			t.Errorf("want Unavailable, got %v", err)
		}
		if r := suite.Exec(suite.Context(t, time.Second), client, c.ID, 1, "true"); status.Code(r.Err) != codes.Unavailable {
			t.Errorf("want Unavailable, got %s", r)
		}
		suite.Must(t, suite.Node.StartRuntime(suite.Context(t, time.Minute)))
		back := time.Now()
		suite.Eventually(t, time.Second, func() error { return version(t.Context(), client) })
		t.Logf("back %s after the runtime", time.Since(back).Round(time.Millisecond))

		suite.Probe{Script: hang.ChildHoldsStdout.Script}.Run(suite.Context(t, 1500*time.Millisecond), client, c).WantTimeout(t, timeouts.RanTooLong)
		suite.WantLeft(t, c, 0)
		suite.Node.KillRuntime()
	}
	suite.Must(t, suite.Node.StartRuntime(suite.Context(t, time.Minute)))
}

// TestEveryMethod sends an empty request to each method of both services, and
// to one that does not exist.
func TestEveryMethod(t *testing.T) {
	guard := suite.Guard(t)
	methods := []string{"/runtime.v1.RuntimeService/NotYetInvented", "/no.such.Service/Method"}
	for _, service := range []grpc.ServiceDesc{runtimeapi.RuntimeService_ServiceDesc, runtimeapi.ImageService_ServiceDesc} {
		for _, m := range service.Methods {
			methods = append(methods, "/"+service.ServiceName+"/"+m.MethodName)
		}
		for _, s := range service.Streams {
			methods = append(methods, "/"+service.ServiceName+"/"+s.StreamName)
		}
	}
	t.Logf("%d methods", len(methods))
	// containerd takes a RemoveImage that names none to mean every image, as its next start shows.
	defer func() {
		_, err := suite.Node.Direct.Images.PullImage(t.Context(), &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: node.Image}})
		suite.Must(t, err)
	}()
	outcome := func(via *node.Client, method string) string {
		ctx := suite.Context(t, waitTimeout)
		if method == runtimeapi.RuntimeService_GetContainerEvents_FullMethodName {
			ctx = suite.Context(t, 100*time.Millisecond)
		}
		stream, err := via.Conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method)
		suite.Must(t, err)
		_ = stream.SendMsg(&emptypb.Empty{}) // RecvMsg has the cause
		replies := 0
		for ; err == nil; replies++ {
			err = stream.RecvMsg(&emptypb.Empty{})
		}
		if status.Code(err) == codes.DeadlineExceeded {
			return "open"
		}
		return fmt.Sprintf("%d replies, then %v", replies-1, err)
	}
	for _, method := range methods {
		// containerd 1.6 crashes on these without a config.
		if method == runtimeapi.RuntimeService_RunPodSandbox_FullMethodName || method == runtimeapi.RuntimeService_CreateContainer_FullMethodName {
			continue
		}
		if direct, guarded := outcome(suite.Node.Direct, method), outcome(guard.Client, method); direct != guarded {
			t.Errorf("%s\ndirect:  %s\nguarded: %s", method, direct, guarded)
		}
	}
}

func TestRepliesAreTheRuntimes(t *testing.T) {
	guard, c := suite.Guard(t), suite.Pod(t, node.PodOptions{})
	ctx := suite.Context(t, waitTimeout)
	for name, call := range map[string]func(*node.Client) (proto.Message, error){
		"ListContainers": func(via *node.Client) (proto.Message, error) {
			return via.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
		},
		"ContainerStatus": func(via *node.Client) (proto.Message, error) {
			return via.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: c.ID})
		},
		"ImageStatus": func(via *node.Client) (proto.Message, error) {
			return via.Images.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: node.Image}})
		},
		"ExecSync with 4 MB of output": func(via *node.Client) (proto.Message, error) {
			return via.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Timeout: 60, Cmd: []string{"head", "-c", "4200000", "/dev/zero"}})
		},
	} {
		direct, err := call(suite.Node.Direct)
		suite.Must(t, err)
		guarded, err := call(guard.Client)
		if err != nil || !proto.Equal(direct, guarded) || proto.Size(direct) == 0 {
			t.Errorf("%s (%v)\ndirect:  %.4000s\nguarded: %.4000s", name, err, direct, guarded)
		}
	}
	if out, err := suite.Stream(ctx, guard.Client, c.ID, "echo", "streamed"); err != nil || out != "streamed\n" {
		t.Errorf("Exec: %q, %v", out, err)
	}
}

func TestShutdownFinishesAProbeInFlight(t *testing.T) {
	guard, c := suite.Brief(t), suite.Pod(t, node.PodOptions{})
	answered := make(chan suite.Result, 1)
	go func() {
		answered <- suite.Probe{Script: hang.ChildHoldsStdout.Script}.Run(context.WithoutCancel(t.Context()), guard.Client, c)
	}()
	suite.AwaitRunning(t, c, "/bin/sleep 300", 1)
	guard.Process.Stop(syscall.SIGTERM)
	(<-answered).WantTimeout(t, timeouts.RanTooLong)
	// Its child is left to the next criguard.
	suite.Must(t, guard.Start(suite.Context(t, waitTimeout)))
	suite.WantLeft(t, c, 0)
}
