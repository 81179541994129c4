package proxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/criguard/criguard/runtime/cri"
)

// These tests stand a gRPC server in for the runtime: no real one sends
// metadata, status details, two-way streams or 80 MiB on request.

const (
	forwarded   = "/future.v9.Service/Forwarded"
	intercepted = "/future.v9.Service/Intercepted"
	known       = "/runtime.v1.RuntimeService/Version"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m)
}

func start(t *testing.T, server *grpc.Server) *grpc.ClientConn {
	t.Helper()
	return dial(t, listen(t, server))
}

// pair returns connections to handle, directly and through the proxy.
func pair(t *testing.T, handle func(grpc.ServerStream) error) (direct, proxied *grpc.ClientConn) {
	t.Helper()
	direct = start(t, grpc.NewServer(
		grpc.ForceServerCodecV2(rawCodec{}),
		grpc.MaxRecvMsgSize(2*cri.MaxMessageSize),
		grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error { return handle(s) }),
	))
	pass := func(ctx context.Context, request []byte, forward Forward) Reply { return forward(ctx, request) }
	handlers := map[string]Handler{intercepted: pass}
	return direct, start(t, NewServer(t.Context(), direct, func(method string) Handler { return handlers[method] }))
}

func TestPanicCostsOneCall(t *testing.T) {
	direct, _ := pair(t, echo)
	proxied := start(t, NewServer(t.Context(), direct, func(method string) Handler {
		return map[string]Handler{intercepted: func(context.Context, []byte, Forward) Reply { panic("boom") }}[method]
	}))
	for _, test := range []struct {
		method string
		want   codes.Code
	}{{intercepted, codes.Internal}, {forwarded, codes.OK}} {
		var reply frame
		if err := proxied.Invoke(t.Context(), test.method, newFrame(nil), &reply, grpc.ForceCodecV2(rawCodec{})); status.Code(err) != test.want {
			t.Errorf("%s: want %s, got %v", test.method, test.want, err)
		}
	}
}

func echo(s grpc.ServerStream) error {
	for {
		var f frame
		if err := s.RecvMsg(&f); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := s.SendMsg(&f); err != nil {
			return err
		}
	}
}

type exchange struct {
	replies         [][]byte
	header, trailer metadata.MD
	err             error
}

func call(ctx context.Context, conn *grpc.ClientConn, method string, requests ...[]byte) (x exchange) {
	s, err := conn.NewStream(ctx, anyCall, method, grpc.ForceCodecV2(rawCodec{}))
	if err != nil {
		return exchange{err: err}
	}
	for _, r := range requests {
		_ = s.SendMsg(newFrame(r))
	}
	_ = s.CloseSend()
	x.header, _ = s.Header()
	for {
		var f frame
		if x.err = s.RecvMsg(&f); x.err != nil {
			break
		}
		x.replies = append(x.replies, f.take())
	}
	if x.trailer = s.Trailer(); errors.Is(x.err, io.EOF) {
		x.err = nil
	}
	return x
}

func (x exchange) String() string {
	return fmt.Sprintf("replies %q, header %q, trailer %q, status %v", x.replies, x.header, x.trailer, status.Convert(x.err).Proto())
}

func TestCallsLookAsTheyDoDirectly(t *testing.T) {
	detailed, err := status.New(codes.ResourceExhausted, "naïve 100%\nline").WithDetails(&errdetails.ErrorInfo{Reason: "WHY"})
	if err != nil {
		t.Fatal(err)
	}
	withMetadata := func(s grpc.ServerStream) {
		// The reply's metadata shows all that the request's held.
		md, _ := metadata.FromIncomingContext(s.Context())
		_ = s.SendHeader(metadata.Pairs("saw-bin", fmt.Sprintf("%q", md), "twice", "1", "twice", "2"))
		s.SetTrailer(metadata.Pairs("end-bin", "\x00\xff"))
	}
	for name, handle := range map[string]func(grpc.ServerStream) error{
		"reply":              func(s grpc.ServerStream) error { withMetadata(s); return echo(s) },
		"error after header": func(s grpc.ServerStream) error { withMetadata(s); return detailed.Err() },
		"trailers only":      func(s grpc.ServerStream) error { s.SetTrailer(metadata.Pairs("k", "v")); return detailed.Err() },
	} {
		t.Run(name, func(t *testing.T) {
			direct, proxied := pair(t, handle)
			ctx := metadata.AppendToOutgoingContext(t.Context(), "traceparent", "00-1", "key-bin", "\x00\xfe", "many", "a", "many", "b")
			for _, method := range []string{forwarded, known, intercepted} {
				for _, request := range [][]byte{[]byte("\xff is not protobuf"), {}} {
					if want, got := call(ctx, direct, method, request), call(ctx, proxied, method, request); got.String() != want.String() {
						t.Errorf("%s\ndirect:  %s\nproxied: %s", method, want, got)
					}
				}
			}
		})
	}
}

func TestContentTypeHasNoSubtype(t *testing.T) {
	_, proxied := pair(t, func(s grpc.ServerStream) error {
		return status.Error(codes.Unknown, metadata.ValueFromIncomingContext(s.Context(), "content-type")[0])
	})
	err := proxied.Invoke(t.Context(), forwarded, newFrame(nil), &frame{}, grpc.ForceCodecV2(rawCodec{}), grpc.CallContentSubtype("proto"))
	if got := status.Convert(err).Message(); got != "application/grpc" {
		t.Errorf("got %q", got)
	}
}

func TestTwoWayStreamIsNotBuffered(t *testing.T) {
	_, proxied := pair(t, echo)
	s, err := proxied.NewStream(t.Context(), anyCall, forwarded, grpc.ForceCodecV2(rawCodec{}))
	if err != nil {
		t.Fatal(err)
	}
	for i := range 200 {
		var f frame
		sent := bytes.Repeat([]byte{byte(i)}, i*997)
		if err := errors.Join(s.SendMsg(newFrame(sent)), s.RecvMsg(&f)); err != nil || !bytes.Equal(f.take(), sent) {
			t.Fatalf("message %d came back changed: %v", i, err)
		}
	}
}

func TestMessageSize(t *testing.T) {
	_, proxied := pair(t, echo)
	message := bytes.Repeat([]byte("criguard"), 80<<20/8)
	for _, method := range []string{forwarded, known, intercepted} {
		if x := call(t.Context(), proxied, method, message); x.err != nil || !bytes.Equal(x.replies[0], message) {
			t.Errorf("%s, 80 MiB: %v", method, x.err)
		}
	}
	if x := call(t.Context(), proxied, forwarded, append(message, 0)); status.Code(x.err) != codes.ResourceExhausted {
		t.Errorf("one byte more: %v", x.err)
	}
}

func TestDeadlineAndCancellationReachTheRuntime(t *testing.T) {
	deadlines, ended := make(chan time.Time), make(chan error)
	_, proxied := pair(t, func(s grpc.ServerStream) error {
		deadline, _ := s.Context().Deadline()
		deadlines <- deadline
		<-s.Context().Done()
		ended <- s.Context().Err()
		return nil
	})
	for _, method := range []string{forwarded, known, intercepted} {
		deadline := time.Now().Add(time.Hour)
		ctx, cancel := context.WithDeadline(t.Context(), deadline)
		go call(ctx, proxied, method, nil)
		if got := <-deadlines; got.Sub(deadline).Abs() > time.Minute {
			t.Errorf("%s: deadline %s, want %s", method, got, deadline)
		}
		cancel()
		if err := <-ended; !errors.Is(err, context.Canceled) {
			t.Errorf("%s: %v", method, err)
		}
	}
}

func TestInterceptedCallTakesOneRequest(t *testing.T) {
	_, proxied := pair(t, echo)
	for _, requests := range [][][]byte{{}, {nil, nil}} {
		if x := call(t.Context(), proxied, intercepted, requests...); status.Code(x.err) != codes.Internal {
			t.Errorf("%d requests: %s", len(requests), x)
		}
	}
}
