//go:build e2e

package suite

import (
	"bytes"
	"errors"
	"io"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Tap stands before the real runtime, counts the stats calls, and adds the faults that no runtime shows on demand.
type Tap struct {
	Socket     string
	Sent, Open atomic.Int64
	// Broken makes the lists of stats fail, as one container's bad metrics do.
	Broken atomic.Bool
	// Hung is the id of a container or pod whose status never comes, or nil.
	Hung atomic.Pointer[string]
	// Omitted is the id of a container that the lists of stats leave out, with its pod, or nil.
	Omitted atomic.Pointer[string]
}

// StartTap serves until the test ends.
func StartTap(t *testing.T) *Tap {
	t.Helper()
	p := &Tap{Socket: filepath.Join(t.TempDir(), "cri.sock")}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", p.Socket)
	Must(t, err)
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, caller grpc.ServerStream) error { return p.pass(caller) }))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return p
}

// pass keeps every field, as those of an Empty are all unknown.
func (p *Tap) pass(caller grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(caller)
	var message emptypb.Empty
	if err := caller.RecvMsg(&message); err != nil {
		return err
	}
	if id := p.Hung.Load(); id != nil && strings.HasSuffix(method, "Status") && bytes.Contains(message.ProtoReflect().GetUnknown(), []byte(*id)) {
		<-caller.Context().Done()
	}
	if strings.HasSuffix(method, "Stats") {
		p.Sent.Add(1)
		p.Open.Add(1)
		defer p.Open.Add(-1)
		if p.Broken.Load() && strings.Contains(method, "/List") {
			return status.Error(codes.Unknown, "failed to decode container metrics")
		}
		if id := p.Omitted.Load(); id != nil {
			return withoutContainer(caller, method, *id)
		}
	}
	md, _ := metadata.FromIncomingContext(caller.Context())
	runtime, err := Node.Direct.Conn.NewStream(metadata.NewOutgoingContext(caller.Context(), md), &grpc.StreamDesc{ServerStreams: true}, method)
	if err == nil {
		err = runtime.SendMsg(&message)
	}
	for err == nil {
		if err = runtime.RecvMsg(&message); err == nil {
			err = caller.SendMsg(&message)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// withoutContainer answers as containerd does when it cannot get one container's metrics. It ignores any filter.
func withoutContainer(caller grpc.ServerStream, method, id string) error {
	omitted := func(s *runtimeapi.ContainerStats) bool { return s.GetAttributes().GetId() == id }
	switch method {
	case runtimeapi.RuntimeService_ListContainerStats_FullMethodName:
		reply, err := Node.Direct.ListContainerStats(caller.Context(), &runtimeapi.ListContainerStatsRequest{})
		if err != nil {
			return err
		}
		reply.Stats = slices.DeleteFunc(reply.GetStats(), omitted)
		return caller.SendMsg(reply)
	case runtimeapi.RuntimeService_ListPodSandboxStats_FullMethodName:
		reply, err := Node.Direct.ListPodSandboxStats(caller.Context(), &runtimeapi.ListPodSandboxStatsRequest{})
		if err != nil {
			return err
		}
		reply.Stats = slices.DeleteFunc(reply.GetStats(), func(s *runtimeapi.PodSandboxStats) bool {
			return slices.ContainsFunc(s.GetLinux().GetContainers(), omitted)
		})
		return caller.SendMsg(reply)
	default:
		return status.Error(codes.Unknown, "no metrics")
	}
}
