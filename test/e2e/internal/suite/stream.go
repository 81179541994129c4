//go:build e2e

package suite

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/url"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/test/node"
)

// Stream runs a command as kubectl exec does, and returns its output. A status
// other than 0 is an error.
func Stream(ctx context.Context, via *node.Client, containerID string, command ...string) (string, error) {
	reply, err := via.Exec(ctx, &runtimeapi.ExecRequest{ContainerId: containerID, Cmd: command, Stdout: true, Stderr: true})
	if err != nil {
		return "", err
	}
	address, err := url.Parse(reply.GetUrl())
	if err != nil {
		return "", err
	}
	executor, err := remotecommand.NewSPDYExecutor(&rest.Config{}, http.MethodPost, address)
	if err != nil {
		return "", err
	}
	var stdout bytes.Buffer
	if err := executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: &stdout, Stderr: io.Discard}); err != nil {
		return "", err
	}
	return stdout.String(), nil
}
