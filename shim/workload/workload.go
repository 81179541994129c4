// Package workload names the controller of a pod.
package workload

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Of returns a name such as "Deployment/web", or else "Pod/" and the pod's name. It needs
// no right to read ReplicaSets: a Deployment names each for itself and its template's hash.
func Of(pod *metav1.ObjectMeta, node string) string {
	if _, static := pod.Annotations[corev1.MirrorPodAnnotationKey]; static {
		return "StaticPod/" + strings.TrimSuffix(pod.Name, "-"+node)
	}
	owner := metav1.GetControllerOfNoCopy(pod)
	if owner == nil {
		return "Pod/" + pod.Name
	}
	if name, ok := strings.CutSuffix(owner.Name, "-"+pod.Labels["pod-template-hash"]); ok && owner.Kind == "ReplicaSet" {
		return "Deployment/" + name
	}
	return owner.Kind + "/" + owner.Name
}
