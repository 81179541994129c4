package proxy

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// Reply is all that a unary call returns. Body counts only if Err is nil.
type Reply struct {
	Header  metadata.MD
	Body    []byte
	Trailer metadata.MD
	Err     error
}

// Forward makes the intercepted call on the runtime. ctx must derive from the
// handler's, which carries the caller's metadata. It may outlive the handler.
type Forward func(ctx context.Context, request []byte) Reply

// Handler answers an intercepted unary call.
type Handler func(ctx context.Context, request []byte, forward Forward) Reply

// Handlers returns the handler for a call, given its full method name, or nil
// to have it forwarded.
type Handlers func(method string) Handler

func (p *proxy) intercept(ctx context.Context, method string, caller grpc.ServerStream, handler Handler) error {
	request, err := soleRequest(method, caller)
	if err != nil {
		return err
	}
	reply := handler(ctx, request, func(ctx context.Context, request []byte) Reply {
		var (
			r    Reply
			body frame
		)
		r.Err = p.upstream.Invoke(ctx, method, newFrame(request), &body,
			grpc.ForceCodecV2(rawCodec{}), grpc.Header(&r.Header), grpc.Trailer(&r.Trailer))
		r.Body = body.take()
		return r
	})

	if err := caller.SetHeader(reply.Header); err != nil {
		return err
	}
	caller.SetTrailer(reply.Trailer)
	if reply.Err != nil {
		return reply.Err
	}
	return caller.SendMsg(newFrame(reply.Body))
}

func soleRequest(method string, caller grpc.ServerStream) ([]byte, error) {
	var first, second frame
	if err := caller.RecvMsg(&first); errors.Is(err, io.EOF) {
		return nil, status.Errorf(codes.Internal, "criguard: %s takes one request message, got none", method)
	} else if err != nil {
		return nil, err
	}
	request := first.take()
	if err := caller.RecvMsg(&second); err == nil {
		second.free()
		return nil, status.Errorf(codes.Internal, "criguard: %s takes one request message, got more", method)
	} else if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return request, nil
}
