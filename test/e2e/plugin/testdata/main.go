// This is somebody else's containerd, in a module of its own. Its log hook
// panics at the message in $PANIC_AT, in the goroutine of criguard's that logs it.
package main

import (
	"context"
	"os"

	_ "github.com/containerd/containerd/v2/cmd/containerd/builtins"
	"github.com/containerd/containerd/v2/cmd/containerd/command"
	"github.com/containerd/log"

	_ "github.com/criguard/criguard/shim/plugin"
)

type hook struct{}

func (hook) Levels() []log.Level { return []log.Level{log.InfoLevel, log.WarnLevel} }

func (hook) Fire(e *log.Entry) error {
	if e.Message == os.Getenv("PANIC_AT") {
		panic("asked for")
	}
	return nil
}

func main() {
	log.L.Logger.AddHook(hook{})
	if err := command.App().Run(context.Background(), append(os.Args, "--log-level", "info")); err != nil {
		log.L.Fatal(err)
	}
}
