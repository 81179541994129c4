// Command peers is the proxies that the benchmark holds criguard against. It is
// a module of its own, so that criguard does not depend on them.
//
//	peers forwarder|grpc-proxy LISTEN-SOCKET RUNTIME-SOCKET
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
)

var errUsage = errors.New("usage: peers forwarder|grpc-proxy LISTEN-SOCKET RUNTIME-SOCKET")

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "peers:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	peers := map[string]func(net.Listener, string) error{"forwarder": forward, "grpc-proxy": grpcProxy}
	if len(args) != 3 || peers[args[0]] == nil {
		return errUsage
	}
	listener, err := new(net.ListenConfig).Listen(context.Background(), "unix", args[1])
	if err != nil {
		return err
	}
	defer listener.Close()
	return peers[args[0]](listener, args[2])
}
