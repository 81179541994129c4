// Command containerd-criguard is containerd with criguard compiled in as a plugin.
package main

import (
	"context"
	"log"
	"os"

	_ "github.com/containerd/containerd/v2/cmd/containerd/builtins"
	"github.com/containerd/containerd/v2/cmd/containerd/command"

	_ "github.com/criguard/criguard/shim/plugin"
)

func main() {
	if err := command.App().Run(context.Background(), os.Args); err != nil {
		log.New(os.Stderr, "containerd: ", 0).Fatal(err)
	}
}
