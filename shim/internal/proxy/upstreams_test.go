package proxy

import (
	"context"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/runtime/cri"
)

const (
	slow  = "/future.v9.Service/Slow"
	fatal = "/future.v9.Service/Fatal"
)

// droppable is a listener whose connections are their own remote address, so that a call can close its own.
type droppable struct{ net.Listener }

type droppableConn struct {
	net.Conn
	net.Addr
}

func (l droppable) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return droppableConn{conn, l.Addr()}, err
}

func (c droppableConn) RemoteAddr() net.Addr {
	return c
}

func listen(t *testing.T, server *grpc.Server) (path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "s")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", path)
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = server.Serve(droppable{listener}) }()
	t.Cleanup(server.Stop)
	return path
}

func dial(t *testing.T, path string) *grpc.ClientConn {
	t.Helper()
	conn, err := cri.Dial(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// slowRuntime answers the method slow once finish is closed, drops the connection
// that calls fatal, and answers any other method with an error that is too large for gRPC.
type slowRuntime struct {
	path          string
	begun, finish chan struct{}
	// dialed receives each connection that is made for a caller.
	dialed chan *grpc.ClientConn
}

func newSlowRuntime(t *testing.T) *slowRuntime {
	t.Helper()
	r := &slowRuntime{begun: make(chan struct{}, 1), finish: make(chan struct{}), dialed: make(chan *grpc.ClientConn, 8)}
	r.path = listen(t, grpc.NewServer(grpc.ForceServerCodecV2(rawCodec{}), grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error {
		switch method, _ := grpc.MethodFromServerStream(s); method {
		case slow:
		case fatal:
			caller, _ := peer.FromContext(s.Context())
			return caller.Addr.(droppableConn).Close()
		default:
			return status.Error(codes.NotFound, strings.Repeat("x", 17<<20))
		}
		r.begun <- struct{}{}
		select {
		case <-r.finish:
		case <-s.Context().Done():
		}
		return echo(s)
	})))
	return r
}

func (r *slowRuntime) proxy(t *testing.T, handler Handler) (path string) {
	t.Helper()
	upstreams := Upstreams{ClientConn: dial(t, r.path), Dial: func() (*grpc.ClientConn, error) {
		conn, err := cri.Dial(r.path)
		r.dialed <- conn
		return conn, err
	}}
	return listen(t, NewServer(t.Context(), upstreams, func(string) Handler { return handler }, grpc.StatsHandler(upstreams)))
}

// survives reports whether a call in flight on conn is answered after harm has run.
func (r *slowRuntime) survives(t *testing.T, conn *grpc.ClientConn, harm func()) bool {
	t.Helper()
	done := make(chan exchange)
	go func() { done <- call(t.Context(), conn, slow, nil) }()
	<-r.begun
	harm()
	close(r.finish)
	return (<-done).err == nil
}

func TestHugeErrorCostsOneCall(t *testing.T) {
	r := newSlowRuntime(t)
	conn := dial(t, r.path)
	if !r.survives(t, conn, func() {
		if x := call(t.Context(), conn, forwarded, nil); x.err == nil {
			t.Error("the call passed")
		}
	}) {
		t.Error("another call on the connection broke")
	}
}

func TestBrokenConnectionCostsOneCaller(t *testing.T) {
	for name, isolated := range map[string]bool{"a connection each": true, "control: one connection": false} {
		r := newSlowRuntime(t)
		path := r.proxy(t, nil)
		if !isolated {
			path = listen(t, NewServer(t.Context(), dial(t, r.path), func(string) Handler { return nil }))
		}
		if got := r.survives(t, dial(t, path), func() { call(t.Context(), dial(t, path), fatal, nil) }); got != isolated {
			t.Errorf("%s: the other caller's call survived: %t", name, got)
		}
	}
}

func TestUpstreamLastsAsLongAsItsCalls(t *testing.T) {
	r, replies := newSlowRuntime(t), make(chan Reply, 1)
	caller := dial(t, r.proxy(t, func(ctx context.Context, request []byte, forward Forward) Reply {
		reply := forward(context.WithoutCancel(ctx), request)
		replies <- reply
		return reply
	}))
	go call(t.Context(), caller, slow, nil)
	<-r.begun
	_ = caller.Close()

	conn := <-r.dialed
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if conn.WaitForStateChange(ctx, connectivity.Ready) {
		t.Error("the connection ended with its caller's")
	}
	close(r.finish)
	if reply := <-replies; reply.Err != nil {
		t.Errorf("the call that outlived its caller: %v", reply.Err)
	}
	ctx, cancel = context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	if !conn.WaitForStateChange(ctx, connectivity.Ready) {
		t.Error("the connection was left open")
	}
}
