package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/criguard/criguard/cmd/criguard/internal/render"
	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
)

func newProbes() *cobra.Command {
	var flags adminFlags
	cmd := &cobra.Command{
		Use:   "probes",
		Short: "Show how long each probe takes, and what enforcement would do to it",
		Long: `Show, for each container and command, how long the command ran from its start.

">1s" means that runs were cut off after 1s. FAILED IN A ROW is the longest run
of failures with a timeout in it that kubelet saw. IF ENFORCED, in audit mode, is
the longest that it would have seen: at the probe's failureThreshold it would
have acted. SUGGESTED is a timeoutSeconds.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return show(cmd, &flags, func(ctx context.Context, admin criguardv1.AdminServiceClient) (*criguardv1.ListProbesResponse, error) {
				return admin.ListProbes(ctx, &criguardv1.ListProbesRequest{})
			}, render.Probes)
		},
	}
	flags.register(cmd)
	return cmd
}
