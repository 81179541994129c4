package main

import (
	"context"
	"io"
	"net"
)

// forward copies bytes and understands none, which is the least that any proxy does.
func forward(listener net.Listener, runtime string) error {
	for {
		caller, err := listener.Accept()
		if err != nil {
			return err
		}
		upstream, err := new(net.Dialer).DialContext(context.Background(), "unix", runtime)
		if err != nil {
			return err
		}
		go pump(upstream, caller)
		go pump(caller, upstream)
	}
}

// pump closes to when from ends, which ends the other direction too.
func pump(to, from net.Conn) {
	defer to.Close()
	_, _ = io.Copy(to, from) // the caller sees a failure as a lost connection
}
