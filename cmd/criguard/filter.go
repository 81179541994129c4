package main

import (
	"github.com/spf13/cobra"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
)

// podFilter is the flags that choose pods. One that is empty matches all.
type podFilter struct {
	namespace, pod string
}

func (f *podFilter) register(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&f.namespace, "namespace", "n", "", "show only the pods of this `namespace`")
	cmd.Flags().StringVar(&f.pod, "pod", "", "show only the pod with this `name`, or NAMESPACE/NAME")
}

func (f *podFilter) matches(pod *criguardv1.Pod) bool {
	return (f.namespace == "" || f.namespace == pod.GetNamespace()) &&
		(f.pod == "" || f.pod == pod.GetName() || f.pod == pod.GetNamespace()+"/"+pod.GetName())
}
