package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"
)

const (
	dropInsFlag = "--config-dir="
	// dropInsMinor is the first version of kubelet that reads drop-ins by default.
	dropInsMinor = 30
)

// kubeletMinor returns the minor version of kubelet, such as 34.
func (c *Cluster) kubeletMinor(ctx context.Context) (minor int, err error) {
	out, err := exec.CommandContext(ctx, c.programs["kubelet"], "--version").Output()
	if err == nil {
		_, err = fmt.Sscanf(string(out), "Kubernetes v1.%d", &minor)
	}
	return minor, err
}

// foldDropIns lets a kubelet that has no drop-ins run the tests that use them. It
// merges them into kubelet's one file, and returns the flags without their directory.
func (c *Cluster) foldDropIns(ctx context.Context, flags []string) ([]string, error) {
	i := slices.IndexFunc(flags, func(flag string) bool { return strings.HasPrefix(flag, dropInsFlag) })
	if i < 0 {
		return flags, nil
	}
	if minor, err := c.kubeletMinor(ctx); err != nil || minor >= dropInsMinor {
		return flags, err
	}
	dropIns, err := filepath.Glob(strings.TrimPrefix(flags[i], dropInsFlag) + "/*.conf")
	if err != nil {
		return nil, err
	}
	var (
		settings map[string]json.RawMessage
		// This is the one map that both set. kubelet merges it key by key.
		thresholds struct{ EvictionHard map[string]string }
	)
	for _, file := range append([]string{c.file("kubelet.yaml")}, dropIns...) {
		text, err := os.ReadFile(file)
		if err := errors.Join(err, yaml.Unmarshal(text, &settings), yaml.Unmarshal(text, &thresholds)); err != nil {
			return nil, err
		}
	}
	if settings["evictionHard"], err = json.Marshal(thresholds.EvictionHard); err != nil {
		return nil, err
	}
	merged, err := json.Marshal(settings)
	if err != nil {
		return nil, err
	}
	return slices.Concat(flags[:i], flags[i+1:]), os.WriteFile(c.file("kubelet.yaml"), merged, 0o600)
}
