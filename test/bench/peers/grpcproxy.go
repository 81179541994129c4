package main

import (
	"context"
	"net"

	"github.com/siderolabs/grpc-proxy/proxy"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
)

// maxMessage is what kubelet and containerd allow.
const maxMessage = 16 << 20

// grpcProxy is a transparent proxy with the library's and gRPC's defaults, on
// one connection to the runtime.
func grpcProxy(listener net.Listener, runtime string) error {
	conn, err := grpc.NewClient("unix://"+runtime,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(
			grpc.ForceCodecV2(proxy.Codec()),
			// The codec's own name would otherwise go in the content type.
			grpc.CallContentSubtype("proto"),
			grpc.MaxCallRecvMsgSize(maxMessage),
		),
	)
	if err != nil {
		return err
	}
	defer conn.Close()
	backends := []proxy.Backend{&proxy.SingleBackend{
		GetConn: func(ctx context.Context) (context.Context, *grpc.ClientConn, error) {
			md, _ := metadata.FromIncomingContext(ctx)
			return metadata.NewOutgoingContext(ctx, md), conn, nil
		},
	}}
	director := func(context.Context, string) (proxy.Mode, []proxy.Backend, error) {
		return proxy.One2One, backends, nil
	}
	return grpc.NewServer(
		grpc.ForceServerCodecV2(proxy.Codec()),
		grpc.UnknownServiceHandler(proxy.TransparentHandler(director)),
		grpc.MaxRecvMsgSize(maxMessage),
	).Serve(listener)
}
