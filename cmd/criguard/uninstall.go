package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/criguard/criguard/cmd/criguard/internal/install"
)

func newUninstall() *cobra.Command {
	var flags installFlags
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Point kubelet back at the runtime, and stop criguard",
		Long: `Undo 'criguard install'. Running pods go on, and a configuration file that you
have changed is kept. It is safe to repeat.

While anything but its own drop-in points kubelet at criguard, it changes
nothing and prints the steps.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.run(cmd, func(ctx context.Context, m *install.Machine) error { return m.Uninstall(ctx) })
		},
	}
	flags.register(cmd)
	return cmd
}
