package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/node"
)

const haproxyConfigFormat = `global
	# Its tables are sized by this, which otherwise follows the limit on descriptors.
	maxconn 100
defaults
	mode http
	timeout connect 5s
	timeout client 10m
	timeout server 10m
listen cri
	bind unix@%s proto h2
	http-reuse always
	server runtime unix@%s proto h2
`

// route is a way to the runtime, on one connection.
type route struct {
	*node.Client
	name string
	// proxy is nil on the direct route.
	proxy *node.Process
}

func direct(runtime *node.Client) *route {
	return &route{Client: runtime, name: "direct"}
}

func (r *route) stop() {
	r.Close()
	r.proxy.Stop(syscall.SIGTERM)
}

// usage is zero on the direct route.
func (r *route) usage() (usage, error) {
	if r.proxy == nil {
		return usage{}, nil
	}
	return usageOf(r.proxy)
}

// startPeer starts one of the proxies in test/bench/peers.
func (b *bench) startPeer(ctx context.Context, name string) (*route, error) {
	program, err := b.node.Program("peers")
	if err != nil {
		return nil, fmt.Errorf("%w; make bench builds it", err)
	}
	socket, err := newSocket(name)
	if err != nil {
		return nil, err
	}
	return startProxy(ctx, name, socket, program, name, socket, b.node.RuntimeSocket())
}

func (b *bench) startHAProxy(ctx context.Context, program string) (*route, error) {
	socket, err := newSocket("haproxy")
	if err != nil {
		return nil, err
	}
	config := socket + ".cfg"
	if err := os.WriteFile(config, fmt.Appendf(nil, haproxyConfigFormat, socket, b.node.RuntimeSocket()), 0o600); err != nil {
		return nil, err
	}
	return startProxy(ctx, "HAProxy", socket, program, "-db", "-f", config)
}

func newSocket(name string) (string, error) {
	dir, err := os.MkdirTemp(node.Dir, name+"-")
	return filepath.Join(dir, "cri.sock"), err
}

// startProxy returns once calls pass.
func startProxy(ctx context.Context, name, socket, program string, args ...string) (*route, error) {
	client, err := node.Connect(socket)
	if err != nil {
		return nil, err
	}
	r := &route{Client: client, name: name}
	if r.proxy, err = node.Start(program, args...); err != nil {
		client.Close()
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	if err := r.proxy.AwaitReady(ctx, func(ctx context.Context) error {
		_, err := r.Version(ctx, &runtimeapi.VersionRequest{})
		return err
	}); err != nil {
		r.stop()
		return nil, err
	}
	return r, nil
}
