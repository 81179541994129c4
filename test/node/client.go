package node

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Client calls one CRI socket.
type Client struct {
	runtimeapi.RuntimeServiceClient
	Images runtimeapi.ImageServiceClient
	Conn   *grpc.ClientConn
	Socket string
}

// Connect returns a client of the socket at path, which need not exist yet.
func Connect(path string) (*Client, error) {
	const retry = 20 * time.Millisecond
	conn, err := grpc.NewClient("unix://"+path,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(100<<20)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: retry, Multiplier: 1, MaxDelay: retry},
			MinConnectTimeout: time.Minute,
		}),
	)
	if err != nil {
		return nil, err
	}
	return &Client{
		RuntimeServiceClient: runtimeapi.NewRuntimeServiceClient(conn),
		Images:               runtimeapi.NewImageServiceClient(conn),
		Conn:                 conn,
		Socket:               path,
	}, nil
}

// Endpoint is the socket as kubelet and crictl take it.
func (c *Client) Endpoint() string {
	return "unix://" + c.Socket
}

// Close closes the connection.
func (c *Client) Close() {
	_ = c.Conn.Close()
}
