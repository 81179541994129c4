package fleet

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/criguard/criguard/shim/workload"
)

// This file tells what it can from pods' specs alone, so it needs nothing installed.

const (
	// startCost is about the CPU time that runc takes to start an exec, and startCostWithSeccomp
	// that of one under a seccomp profile. docs/helm.md says how they were measured.
	startCost            = 30 * time.Millisecond
	startCostWithSeccomp = 58 * time.Millisecond
	// defaultPeriod and defaultTimeout are Kubernetes', in seconds.
	defaultPeriod  = 10
	defaultTimeout = 1
)

// Probed is what the specs of a workload's running pods say of its exec probes.
type Probed struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Pods      int    `json:"pods"`
	// Hang is the worst among its probes.
	Hang Hang `json:"hang"`
	// DefaultTimeout is true if one of them has the timeout of 1 s.
	DefaultTimeout bool `json:"defaultTimeout"`
	// ExecsPerSecond leaves out start-up probes. EstimatedCores is what starting that many costs.
	ExecsPerSecond float64 `json:"execsPerSecond"`
	EstimatedCores float64 `json:"estimatedCores"`
}

// podSpec is the little of a pod that is decoded, as a cluster has tens of thousands.
type podSpec struct {
	Metadata struct {
		Namespace, Name string
		Labels          struct {
			Hash string `json:"pod-template-hash"`
		}
		Annotations struct {
			Mirror *string `json:"kubernetes.io/config.mirror"`
		}
		OwnerReferences []metav1.OwnerReference
	}
	Spec struct {
		NodeName                   string
		SecurityContext            securityContext
		InitContainers, Containers []containerSpec
	}
}

type containerSpec struct {
	SecurityContext                             securityContext
	StartupProbe, LivenessProbe, ReadinessProbe probeSpec
}

type securityContext struct {
	SeccompProfile struct {
		Type corev1.SeccompProfileType
	}
}

type probeSpec struct {
	Exec struct {
		Command []string
	}
	TimeoutSeconds, PeriodSeconds int
}

func (p *podSpec) workload() string {
	meta := metav1.ObjectMeta{
		Name:            p.Metadata.Name,
		Labels:          map[string]string{"pod-template-hash": p.Metadata.Labels.Hash},
		OwnerReferences: p.Metadata.OwnerReferences,
	}
	if mirror := p.Metadata.Annotations.Mirror; mirror != nil {
		meta.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: *mirror}
	}
	return workload.Of(&meta, p.Spec.NodeName)
}

// probed returns what one pod adds to its workload, or false if it has no exec probe.
// runtime is its node's containerRuntimeVersion, or empty if that is unknown.
func (p *podSpec) probed(runtime string) (Probed, bool) {
	total := Probed{Namespace: p.Metadata.Namespace, Hang: NoHang}
	for _, c := range slices.Concat(p.Spec.InitContainers, p.Spec.Containers) {
		cost := startCost
		seccomp := cmp.Or(c.SecurityContext.SeccompProfile.Type, p.Spec.SecurityContext.SeccompProfile.Type)
		if seccomp != "" && seccomp != corev1.SeccompProfileTypeUnconfined {
			cost = startCostWithSeccomp
		}
		for _, probe := range []*probeSpec{&c.StartupProbe, &c.LivenessProbe, &c.ReadinessProbe} {
			if len(probe.Exec.Command) == 0 {
				continue
			}
			total.Pods = 1
			total.Hang = worse(total.Hang, hangOf(probe.Exec.Command))
			total.DefaultTimeout = total.DefaultTimeout || probe.TimeoutSeconds <= defaultTimeout
			if probe != &c.StartupProbe {
				rate := 1 / float64(cmp.Or(probe.PeriodSeconds, defaultPeriod))
				total.ExecsPerSecond += rate
				total.EstimatedCores += rate * cost.Seconds()
			}
		}
	}
	// CRI-O kills a probe's whole process group, and answers.
	if strings.HasPrefix(runtime, "cri-o:") {
		total.Hang = NoHang
	}
	return total, total.Pods > 0
}

func (p *Probed) add(other Probed) {
	p.Pods += other.Pods
	p.Hang = worse(p.Hang, other.Hang)
	p.DefaultTimeout = p.DefaultTimeout || other.DefaultTimeout
	p.ExecsPerSecond += other.ExecsPerSecond
	p.EstimatedCores += other.EstimatedCores
}
