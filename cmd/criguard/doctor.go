package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/criguard/criguard/cmd/criguard/internal/doctor"
	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/cri"
	"github.com/criguard/criguard/shim/config"
)

func newDoctor() *cobra.Command {
	var (
		admin    adminFlags
		opts     doctor.Options
		endpoint string
	)
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the node for leaked execs, stuck shims and harmful settings",
		Long: `Check the node for leaked execs, stuck shims and harmful settings.

It works with or without the daemon, and changes nothing. It prints each finding
with its fix, and exits 1 if any is a failure. Run it as root.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if cmd.Flags().Changed("node-monitor-grace-period") && opts.NodeMonitorGrace <= 0 {
				return fmt.Errorf("--node-monitor-grace-period %s: want a duration such as 50s", opts.NodeMonitorGrace)
			}
			if endpoint != "" {
				if opts.RuntimeSocket, err = cri.SocketPath(endpoint); err != nil {
					return fmt.Errorf("--runtime-endpoint: %w", err)
				}
			}
			opts.Status = func(ctx context.Context) (*criguardv1.GetStatusResponse, error) { return statusIfRunning(ctx, &admin) }

			report := doctor.Examine(cmd.Context(), opts)
			write := report.WriteText
			if admin.output == "json" {
				write = report.WriteJSON
			}
			if err := write(cmd.OutOrStdout()); err != nil {
				return err
			}
			return report.Err()
		},
	}
	admin.register(cmd)
	flags := cmd.Flags()
	flags.StringVar(&endpoint, "runtime-endpoint", "", "the runtime's `socket` (default: the daemon's, or find it)")
	flags.StringVar(&opts.KubeletConfig, "kubelet-config", "", "kubelet's configuration `file`, or directory of drop-ins (default: ask the running kubelet)")
	flags.StringVar(&opts.ConfigFile, "config", "", "criguard's `file`, read if the daemon does not run (default: "+config.SystemFile+", if it exists)")
	flags.DurationVar(&opts.NodeMonitorGrace, "node-monitor-grace-period", 0,
		"kube-controller-manager's flag of that name, to check kubelet's heartbeat against")
	return cmd
}

// statusIfRunning returns neither a reply nor an error if the daemon does not run.
func statusIfRunning(ctx context.Context, admin *adminFlags) (reply *criguardv1.GetStatusResponse, err error) {
	if reply, err = admin.status(ctx); errors.Is(err, errNotRunning) {
		err = nil
	}
	return reply, err
}
