package fleet

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/criguard/criguard/internal/render"
)

// PluginName is the name by which kubectl finds `kubectl criguard`.
const PluginName = "kubectl-criguard"

// NewCommand returns `criguard fleet`.
func NewCommand() *cobra.Command {
	var (
		loading           = clientcmd.NewDefaultClientConfigLoadingRules()
		overrides         clientcmd.ConfigOverrides
		namespace, output string
	)
	cmd := &cobra.Command{
		Use:   "fleet",
		Short: "Show which workloads' probes may hang, and what criguard has found on each node",
		Long: `Show each workload with exec probes: whether a check that stalls may hang kubelet,
and an estimate of what its probes cost. That needs nothing installed.

With criguard's Helm chart it adds each node's mode, version and problems, and each
workload's leaks and what enforcement would change for it.

It lists nodes, pods and leases, and names any that you may not.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if output != "table" && output != "json" {
				return fmt.Errorf("--output %q: want table or json", output)
			}
			config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(loading, &overrides).ClientConfig()
			if clientcmd.IsEmptyConfig(err) {
				return errors.New("there is no kubeconfig: set KUBECONFIG, or pass --kubeconfig")
			} else if err != nil {
				return err
			}
			client, err := NewClient(config)
			if err != nil {
				return err
			}
			f, err := Gather(cmd.Context(), client, namespace)
			switch {
			case err != nil:
				return err
			case output == "json":
				return render.Indented(cmd.OutOrStdout(), f)
			default:
				return f.WriteTable(cmd.OutOrStdout())
			}
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&loading.ExplicitPath, "kubeconfig", "", "the `file` with the cluster's credentials (default: as kubectl)")
	flags.StringVar(&overrides.CurrentContext, "context", "", "the `name` of a context in that file")
	flags.StringVarP(&namespace, "namespace", "n", "", "show only the workloads of this `namespace`, unless it is the chart's")
	flags.StringVarP(&output, "output", "o", "table", "table or json")
	return cmd
}

// NewPlugin returns `kubectl criguard`, which is the same with or without the word fleet.
func NewPlugin() *cobra.Command {
	cmd := NewCommand()
	cmd.Use, cmd.Annotations = PluginName, map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl criguard"}
	cmd.SilenceUsage, cmd.SilenceErrors, cmd.CompletionOptions.DisableDefaultCmd = true, true, true
	cmd.AddCommand(NewCommand())
	return cmd
}
