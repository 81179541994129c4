package node

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// PluginID is the name of criguard's section in containerd's file.
const PluginID = "io.criguard.proxy.v1.criguard"

// RestartRuntime starts the given containerd in place of the node's, with more
// text at the end of its file. The containers go on.
func (n *Node) RestartRuntime(ctx context.Context, program, more string) (*Process, error) {
	n.daemon.Stop(syscall.SIGTERM)
	n.plan.Daemon = program
	path := filepath.Join(Dir, "containerd.toml")
	if n.baseConfig == nil {
		var err error
		if n.baseConfig, err = os.ReadFile(path); err != nil {
			return nil, err
		}
	}
	const criTable = `[plugins."io.containerd.grpc.v1.cri"]` + "\n"
	config := strings.Replace(string(n.baseConfig), criTable, criTable+n.criSetting+"\n", 1)
	if err := os.WriteFile(path, []byte(config+"\n"+more), 0o644); err != nil {
		return nil, err
	}
	err := n.StartRuntime(ctx)
	return n.daemon, err
}

// ConfigureCRI restarts containerd with one more line of TOML in its CRI
// plugin's table, or with none. A criguard that is its plugin must be started later.
func (n *Node) ConfigureCRI(ctx context.Context, setting string) error {
	n.criSetting = setting
	_, err := n.RestartRuntime(ctx, n.plan.Daemon, "")
	return err
}

// restartWithPlugin turns the flags of criguard serve, and the file that they name, into the plugin's section.
func (n *Node) restartWithPlugin(ctx context.Context, args []string) (*Process, error) {
	section := map[string]any{}
	flags := pflag.NewFlagSet("serve", pflag.ContinueOnError)
	for flag, key := range map[string]string{"listen": "listen", "state-dir": "stateDir", "metrics-address": "metricsAddress", "kubelet-config": "kubeletConfig", "kubeconfig": "kubeconfig"} {
		flags.Func(flag, "", func(value string) error { section[key] = value; return nil })
	}
	flags.Func("config", "", func(path string) error {
		text, err := os.ReadFile(path)
		return errors.Join(err, yaml.Unmarshal(text, section))
	})
	flags.Func("start-allowance", "", func(value string) error {
		exec := map[string]any{"startAllowance": value}
		fromFile, _ := section["exec"].(map[string]any)
		maps.Copy(exec, fromFile)
		section["exec"] = exec
		return nil
	})
	flags.BoolFunc("show-args", "", func(string) error { section["showArgs"] = true; return nil })
	// These two are containerd's to say.
	flags.String("runtime-endpoint", "", "")
	flags.String("log-level", "", "")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	text, err := toml.Marshal(map[string]map[string]map[string]any{"plugins": {PluginID: section}})
	if err != nil {
		return nil, err
	}
	return n.RestartRuntime(ctx, n.plan.Daemon, string(text))
}
