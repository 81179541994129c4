package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/criguard/criguard/shim/state"
)

// Registering a completion fails only for a flag that does not exist.

func stateDirFlag(cmd *cobra.Command, dir *string) {
	cmd.Flags().StringVar(dir, "state-dir", string(state.DefaultDir), "the `directory` with criguard's state and admin socket")
	_ = cmd.MarkFlagDirname("state-dir")
}

func complete(cmd *cobra.Command, flag string, values ...string) {
	_ = cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
}

func oneArg(what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 {
			return fmt.Errorf("'%s' takes one argument: %s", cmd.CommandPath(), what)
		}
		return nil
	}
}
