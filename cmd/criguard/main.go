// Command criguard is a CRI proxy that holds exec probes to their deadlines.
package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/criguard/criguard/cmd/criguard/internal/render"
)

func main() {
	if err := newRoot().Execute(); err != nil {
		fmt.Fprintln(render.Escaping(os.Stderr), "criguard:", err)
		os.Exit(1)
	}
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:           "criguard",
		Short:         "A CRI proxy that holds exec probes to their deadlines",
		Version:       version(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (see '%s --help')", err, cmd.CommandPath())
	})
	root.AddCommand(newServe(), newStatus(), newExecs(), newTimeouts(), newProbes(), newTop(), newConfig(), newBypass())
	return root
}
