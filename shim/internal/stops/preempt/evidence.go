package preempt

import (
	"fmt"

	"github.com/criguard/criguard/runtime/crio"
	"github.com/criguard/criguard/runtime/kubelet"
)

// separateDiskGCSince is the minor version from which the gate KubeletSeparateDiskGC is on by default.
const separateDiskGCSince = 31

// passesListImages reports whether ListImages may be the only call of a pass. On
// CRI-O kubelet takes its stats from cAdvisor, and without that gate it adds up
// the images' sizes where it would otherwise call ImageFsInfo.
func passesListImages(runtimeName string, k *kubelet.Settings) bool {
	return runtimeName == crio.RuntimeName && !k.Enabled("KubeletSeparateDiskGC", separateDiskGCSince)
}

// missingEvidence returns why the calls on the proxy's socket cannot tell a
// kubelet that is blocked from one that is busy removing images, or nil.
func missingEvidence(k *kubelet.Settings, socket string) error {
	if k.ImagesBypass(socket) {
		return fmt.Errorf("imageServiceEndpoint sends kubelet's image calls to %s", k.ImageEndpoint)
	}
	return nil
}
