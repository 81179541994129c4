//go:build e2e

package suite

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/test/node"
)

const commandTimeout = 15 * time.Second

// Operated is a criguard with a configuration file and a metrics port.
type Operated struct {
	*node.Guard
	File, Address string
}

// Operate starts a criguard whose file has the given content.
func Operate(t *testing.T, config string, flags ...string) *Operated {
	t.Helper()
	o := &Operated{File: filepath.Join(t.TempDir(), "criguard.yaml"), Address: FreeAddress(t)}
	Must(t, os.WriteFile(o.File, []byte(config), 0o600))
	o.Guard = Guard(t, append([]string{"--config", o.File, "--metrics-address", o.Address}, flags...)...)
	return o
}

// BriefGrace is the setting for a test of what is killed, or how. The children of an
// overdue exec go the default way, but are gone within the second that [WantLeft] waits.
const BriefGrace = "childGrace: 200ms"

// Brief starts a criguard with [BriefGrace], and otherwise the default settings.
func Brief(t *testing.T, flags ...string) *Operated {
	t.Helper()
	return Operate(t, "exec: {"+BriefGrace+"}", flags...)
}

// FreeAddress returns a port on the node's loopback.
func FreeAddress(t *testing.T) string {
	t.Helper()
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	Must(t, err)
	defer l.Close()
	return l.Addr().String()
}

// Reload replaces the file, and returns once criguard has read it.
func (o *Operated) Reload(t *testing.T, config string) {
	t.Helper()
	before := o.Status(t).GetConfig()
	Must(t, os.WriteFile(o.File, []byte(config), 0o600))
	Must(t, o.Guard.Reload(Context(t, setupTimeout)))
	Eventually(t, commandTimeout, func() error {
		if proto.Equal(before, o.Status(t).GetConfig()) {
			return errors.New("the file has not been read")
		}
		return nil
	})
}

// Run returns the output of a criguard command, which must succeed.
func (o *Operated) Run(t *testing.T, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := o.Command(Context(t, commandTimeout), args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("criguard %s: %v: %s", strings.Join(args, " "), err, &stderr)
	}
	return string(out)
}

// JSON runs a command with -o json, and decodes its output into reply.
func (o *Operated) JSON(t *testing.T, reply proto.Message, args ...string) {
	t.Helper()
	Must(t, protojson.Unmarshal([]byte(o.Run(t, append(args, "-o", "json")...)), reply))
}

// Status returns what criguard status prints.
func (o *Operated) Status(t *testing.T) *criguardv1.GetStatusResponse {
	t.Helper()
	reply := &criguardv1.GetStatusResponse{}
	o.JSON(t, reply, "status")
	return reply
}

// Health returns the exit status and the output of criguard health.
func (o *Operated) Health(t *testing.T, args ...string) (int, string) {
	t.Helper()
	// This is node-problem-detector's limit.
	cmd := o.Command(Context(t, 5*time.Second), append([]string{"health"}, args...)...)
	out, _ := cmd.Output()
	return cmd.ProcessState.ExitCode(), string(out)
}

// AwaitHealth waits until a check exits with status, and fails the test unless it then prints text.
func (o *Operated) AwaitHealth(t *testing.T, check string, status int, text string) {
	t.Helper()
	Eventually(t, commandTimeout, func() error {
		if got, out := o.Health(t, check); got != status || !strings.Contains(out, text) || len(out) > 80 {
			time.Sleep(node.Scale(50 * time.Millisecond))
			return fmt.Errorf("health %s: want exit %d and %q in 80 bytes, got exit %d and %q", check, status, text, got, out)
		}
		return nil
	})
}

// Upgrade sends SIGUSR2, and returns the old process once the new one answers.
func (o *Operated) Upgrade(t *testing.T) *node.Process {
	t.Helper()
	old := o.Process
	old.Signal(syscall.SIGUSR2)
	Eventually(t, commandTimeout, func() error {
		if pid := int(o.Status(t).GetPid()); pid != old.PID() {
			return o.Follow(pid)
		}
		return errors.New("the old criguard still answers")
	})
	return old
}

// Timeouts returns what criguard timeouts prints of one container.
func (o *Operated) Timeouts(t *testing.T, containerID string) []*criguardv1.Timeout {
	t.Helper()
	var reply criguardv1.ListTimeoutsResponse
	o.JSON(t, &reply, "timeouts")
	return slices.DeleteFunc(reply.GetTimeouts(), func(x *criguardv1.Timeout) bool { return x.GetDetail().GetContainer().GetId() != containerID })
}

// Probe returns what criguard probes prints of a container's only probe, once
// it has run that many times.
func (o *Operated) Probe(t *testing.T, containerID string, runs uint64) *criguardv1.Probe {
	t.Helper()
	var found []*criguardv1.Probe
	Eventually(t, time.Minute, func() error {
		var reply criguardv1.ListProbesResponse
		o.JSON(t, &reply, "probes")
		found = slices.DeleteFunc(reply.GetProbes(), func(p *criguardv1.Probe) bool { return p.GetContainer().GetId() != containerID })
		if len(found) != 1 || found[0].GetRuns() < runs {
			time.Sleep(node.Scale(200 * time.Millisecond))
			return fmt.Errorf("want one probe with %d runs, got %v", runs, found)
		}
		return nil
	})
	return found[0]
}

// Get returns the status and body of a path on the metrics port.
func (o *Operated) Get(t *testing.T, path string) (int, string) {
	t.Helper()
	request, err := http.NewRequestWithContext(Context(t, commandTimeout), http.MethodGet, "http://"+o.Address+path, nil)
	Must(t, err)
	response, err := http.DefaultClient.Do(request)
	Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	Must(t, err)
	return response.StatusCode, string(body)
}

// Metric returns the value of a series, which is written as the page has it.
func (o *Operated) Metric(t *testing.T, series string) float64 {
	t.Helper()
	_, page := o.Get(t, "/metrics")
	for line := range strings.Lines(page) {
		if text, ok := strings.CutPrefix(line, series+" "); ok {
			value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
			Must(t, err)
			return value
		}
	}
	t.Fatalf("there is no series %s", series)
	return 0
}

// WantMetrics fails the test unless each series has its value.
func (o *Operated) WantMetrics(t *testing.T, want map[string]float64) {
	t.Helper()
	for series, value := range want {
		if got := o.Metric(t, series); got != value {
			t.Errorf("%s is %v, want %v", series, got, value)
		}
	}
}

// WantText fails the test unless text has each of parts.
func WantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("want %q in:\n%s", part, text)
		}
	}
}
