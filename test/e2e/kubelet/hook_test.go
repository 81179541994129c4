//go:build e2e

package kubelet_test

import (
	"errors"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/criguard/criguard/test/e2e/internal/suite"
)

func TestAHookThatKeepsADeletedPodIsNamed(t *testing.T) {
	if !suite.Long() {
		t.Skip("it takes 5 minutes: run make test-long")
	}
	guard := suite.Operate(t, "")
	c := startKubelet(t, startCluster(t), guard.Client)
	c.forceDelete = true
	hook := &corev1.LifecycleHandler{Exec: &corev1.ExecAction{Command: []string{"sh", "-c", ": >/shared/hook; sleep 3000"}}}
	p := c.run(t, corev1.Container{Lifecycle: &corev1.Lifecycle{PostStart: hook}}, 1)
	began := p.awaitFile(t, "hook")
	suite.Must(t, c.DeletePod(t.Context(), p.name))

	suite.Eventually(t, 6*time.Minute, func() error {
		if time.Sleep(2 * time.Second); len(guard.Status(t).GetLongHooks()) == 0 {
			return errors.New("no hook is reported")
		}
		return nil
	})
	if _, err := c.Pod(t.Context(), p.name); err != nil || time.Since(began) < 5*time.Minute-time.Second {
		t.Errorf("want the pod still there after 5 minutes, got %v after %s", err, time.Since(began))
	}
	suite.WantText(t, guard.Run(t, "status"), "HOOK STILL RUNS", p.name, "hookTimeout")
	// Its exit status is about other findings.
	report, _ := guard.Command(suite.Context(t, waitTimeout), "doctor").Output()
	suite.WantText(t, string(report), p.name+": the hook sh of container app has run for 5m", "hookTimeout")
}
