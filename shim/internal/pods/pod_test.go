package pods

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/shim/internal/probestats"
)

func TestWorkload(t *testing.T) {
	for want, owner := range map[string]string{
		"Deployment/web-api": "ReplicaSet/web-api-7c9f", "ReplicaSet/web-1": "ReplicaSet/web-1", "StatefulSet/db-7c9f": "StatefulSet/db-7c9f", "Pod/web-n1": "",
	} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web-n1", Labels: map[string]string{"pod-template-hash": "7c9f"}}}
		if kind, name, ok := strings.Cut(owner, "/"); ok {
			pod.OwnerReferences = []metav1.OwnerReference{{Kind: "Other", Name: "other"}, {Kind: kind, Name: name, Controller: new(true)}}
		}
		if got := Summarize(pod).Workload; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestDeletingAMirrorDeletesNoPod(t *testing.T) {
	p := Summarize(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "etcd-n1", Annotations: map[string]string{corev1.MirrorPodAnnotationKey: "hash"}, DeletionTimestamp: new(metav1.Now())},
		Spec:       corev1.PodSpec{NodeName: "n1"},
	})
	if p.Workload != "StaticPod/etcd" || !p.Critical || !p.GraceEnds.IsZero() {
		t.Errorf("got %+v", p)
	}
}

func TestCriticalByPriority(t *testing.T) {
	for priority, want := range map[int32]bool{1_000_000_000: false, 2_000_000_000: true} {
		if Summarize(&corev1.Pod{Spec: corev1.PodSpec{Priority: &priority}}).Critical != want {
			t.Errorf("priority %d is not %t", priority, want)
		}
	}
}

func TestProbeIsMatchedAsKubeletExpandsIt(t *testing.T) {
	sidecar := corev1.Container{
		Name: "proxy",
		Env:  []corev1.EnvVar{{Name: "A", Value: "old"}, {Name: "A", Value: "secret $(B)"}, {Name: "B", ValueFrom: &corev1.EnvVarSource{}}},
		LivenessProbe: &corev1.Probe{TimeoutSeconds: 2, PeriodSeconds: 5, FailureThreshold: 4, ProbeHandler: corev1.ProbeHandler{
			Exec: &corev1.ExecAction{Command: []string{"$(A)", "<$(B)>", "$(C)", "$$(A)", "$$$(A)", "$A $(A", "$()"}},
		}},
	}
	p := Summarize(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{"last-applied": "secret"}},
		Spec:       corev1.PodSpec{InitContainers: []corev1.Container{sidecar}},
	})
	sent := []string{"secret $(B)", "<>", "$(C)", "$(A)", "$secret $(B)", "$A $(A", "$()"}
	want := []probestats.Spec{{Kind: probestats.Liveness, Period: 5 * time.Second, Threshold: 4}}
	if got := p.Probes("proxy", probestats.KeyOf(2*time.Second, sent)); !slices.Equal(got, want) || p.Probes("proxy", probestats.KeyOf(time.Second, sent)) != nil {
		t.Errorf("got %v", got)
	}
	if kept := fmt.Sprintf("%+v", p); strings.Contains(kept, "secret") {
		t.Errorf("kept %s", kept)
	}
}

func FuzzExpand(f *testing.F) {
	f.Add("$(A)$$(", "$(A)")
	f.Fuzz(func(t *testing.T, text, value string) {
		// Doubling each $ is how a spec says to leave it alone.
		env := []corev1.EnvVar{{Name: "A", Value: value}}
		if got := expand([]string{text, strings.ReplaceAll(text, "$", "$$")}, env)[1]; got != text {
			t.Errorf("got %q", got)
		}
	})
}

func TestCurrentLabels(t *testing.T) {
	sandbox := index.Pod{Labels: map[string]string{"old": "1", "io.kubernetes.pod.name": "web"}}
	p := Summarize(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"new": "1", "io.kubernetes.pod.name": "forged"}}})
	if got := fmt.Sprint(p.CurrentLabels(sandbox), (*Pod)(nil).CurrentLabels(sandbox)); got != "map[io.kubernetes.pod.name:web new:1] map[io.kubernetes.pod.name:web old:1]" {
		t.Error(got)
	}
}
