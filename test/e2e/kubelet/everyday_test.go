//go:build e2e

package kubelet_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
)

// app serves /shared over HTTP, echoes its input, and takes a moment to stop.
const app = `
trap 'echo term >>/shared/order; /bin/sleep 1; echo drained >>/shared/order; exit' TERM
httpd -p 8080 -h /shared
echo hello
exec 3<&0
(while read line; do echo "heard $line"; done <&3) &
wait`

// hook outlasts the probes' timeout, which must not apply to it.
func hook(name string) *corev1.LifecycleHandler {
	script := fmt.Sprintf("/bin/sleep %.1f; echo %s >>/shared/order", 1.5*suite.Timeout().Seconds(), name)
	return &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"sh", "-c", script}}}
}

// everydayUse makes the same demands with and without criguard.
func (c *cluster) everydayUse(t *testing.T) {
	t.Helper()
	const grace = 30
	p := c.run(t, corev1.Container{
		Command:       []string{"sh", "-c", app},
		Stdin:         true,
		Lifecycle:     &corev1.Lifecycle{PostStart: hook("postStart"), PreStop: hook("preStop")},
		LivenessProbe: probe(1, "sh", "-c", "echo >>/shared/probed"),
	}, int64(seconds(grace)))
	id := containerID(p.await(t, "ready", ready))

	t.Run("postStart", func(t *testing.T) {
		if got := p.read("order"); got != "postStart\n" {
			t.Errorf("got %q", got)
		}
	})
	t.Run("logs", p.logs)
	t.Run("exec", p.exec)
	t.Run("attach", p.attach)
	t.Run("port-forward", p.portForward)
	t.Run("stats", p.stats)

	c.kubelet.Stop(syscall.SIGTERM)
	c.start(t)
	t.Run("restart of kubelet", func(t *testing.T) {
		before := len(p.read("probed"))
		suite.Eventually(t, waitTimeout, func() error {
			if len(p.read("probed")) < before+2 {
				return errors.New("probes have not resumed")
			}
			return nil
		})
		if status := p.await(t, "ready", ready); containerID(status) != id || p.failures(t, "") > 0 {
			t.Errorf("the container was disturbed: %+v", status)
		}
	})
	t.Run("preStop and graceful deletion", func(t *testing.T) {
		start := time.Now()
		suite.Must(t, p.remove())
		if got := p.read("order"); got != "postStart\npreStop\nterm\ndrained\n" || time.Since(start).Seconds() >= float64(seconds(grace)) {
			t.Errorf("got %q after %s", got, time.Since(start))
		}
	})
}

func (p *pod) logs(t *testing.T) {
	if out, err := p.Kubectl(suite.Context(t, waitTimeout), "logs", p.name).CombinedOutput(); err != nil || string(out) != "hello\n" {
		t.Errorf("got %q, %v", out, err)
	}
}

func (p *pod) exec(t *testing.T) {
	cmd := p.Kubectl(suite.Context(t, waitTimeout), "exec", "-i", p.name, "--", "sh", "-c", "cat; exit 7")
	cmd.Stdin = strings.NewReader("piped\n")
	if out, err := cmd.Output(); cmd.ProcessState.ExitCode() != 7 || string(out) != "piped\n" {
		t.Errorf("got %q, %v", out, err)
	}
}

// firstLine starts cmd, and returns the first line that it prints. cmd ends with the test.
func firstLine(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	suite.Must(t, err)
	suite.Must(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Wait()
		if t.Failed() {
			t.Logf("kubectl: %s", &stderr)
		}
	})
	line, err := bufio.NewReader(stdout).ReadString('\n')
	suite.Must(t, err)
	return line
}

func (p *pod) attach(t *testing.T) {
	cmd := p.Kubectl(suite.Context(t, waitTimeout), "attach", "-i", "--quiet", p.name)
	stdin, err := cmd.StdinPipe()
	suite.Must(t, err)
	// The runtime connects input before output, so one line's echo could be lost.
	go func() {
		for {
			if _, err := io.WriteString(stdin, "you\n"); err != nil {
				return
			}
			time.Sleep(poll)
		}
	}()
	if got := firstLine(t, cmd); got != "heard you\n" {
		t.Errorf("got %q", got)
	}
}

func (p *pod) portForward(t *testing.T) {
	ctx := suite.Context(t, waitTimeout)
	var address string
	_, err := fmt.Sscanf(firstLine(t, p.Kubectl(ctx, "port-forward", "--address", "127.0.0.1", p.name, ":8080")), "Forwarding from %s", &address)
	suite.Must(t, err)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/order", nil)
	suite.Must(t, err)
	response, err := http.DefaultClient.Do(request)
	suite.Must(t, err)
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err != nil || string(body) != "postStart\n" {
		t.Errorf("got %q, %v", body, err)
	}
}

func (p *pod) stats(t *testing.T) {
	suite.Eventually(t, waitTimeout, func() error {
		summary, err := p.Summary(t.Context())
		if err != nil {
			return err
		}
		for _, s := range summary.Pods {
			if s.PodRef.Name == p.name && len(s.Containers) == 1 &&
				s.Containers[0].CPU.UsageCoreNanoSeconds > 0 && s.Containers[0].Memory.WorkingSetBytes > 0 {
				return nil
			}
		}
		time.Sleep(5 * poll)
		return fmt.Errorf("no CPU and memory for the pod in %+v", summary)
	})
}
