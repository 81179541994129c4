package main

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/criguard/criguard/internal/render"
	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/config"
)

func newConfig() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "config",
		Short: "Check a configuration file, or explain the settings in force",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newConfigCheck(), newConfigExplain())
	return cmd
}

func newConfigCheck() *cobra.Command {
	return &cobra.Command{
		Use:   "check FILE",
		Short: "Check a configuration file; - is standard input",
		Args:  oneArg("the file to check"),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := readConfig(args[0], cmd.InOrStdin())
			if err != nil {
				return err
			}
			if c.Exec.Anywhere(func(s config.Settings) bool { return s.Runner == config.Resident && s.Mode != config.Enforce }) {
				fmt.Fprintln(cmd.ErrOrStderr(), "criguard: runner: resident has no effect on containers in mode audit or off")
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "ok (default mode: %s, rules: %d)\n", c.Exec.Base().Mode, len(c.Exec.Rules))
			return err
		},
	}
}

// readConfig reads a file as serve does. Unlike serve, it takes a pipe too.
func readConfig(name string, stdin io.Reader) (config.Config, error) {
	if name == "-" {
		return config.Read(name, stdin)
	}
	if info, err := os.Stat(name); err != nil || info.Mode().IsRegular() {
		return config.Load(name)
	}
	pipe, err := os.Open(name)
	if err != nil {
		return config.Config{}, err
	}
	defer pipe.Close()
	return config.Read(name, pipe)
}

func newConfigExplain() *cobra.Command {
	var flags adminFlags
	cmd := &cobra.Command{
		Use:   "explain CONTAINER",
		Short: "Show a container's settings, and where each came from",
		Long: `Show the settings in force for a running container, and where each came from.

CONTAINER is NAME, POD/NAME, NAMESPACE/POD/NAME, or an id or its beginning.`,
		Args:              oneArg("a container's name or id"),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			return show(cmd, &flags, func(ctx context.Context, admin criguardv1.AdminServiceClient) (*criguardv1.ExplainConfigResponse, error) {
				return admin.ExplainConfig(ctx, &criguardv1.ExplainConfigRequest{Container: args[0]})
			}, render.Settings)
		},
	}
	flags.register(cmd)
	return cmd
}
