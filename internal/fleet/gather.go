package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
)

// cluster is what has been read from the API server.
type cluster struct {
	client *rest.RESTClient
	// namespace is that of the workloads to show, or empty for all.
	namespace string
	// runtimes has each node's containerRuntimeVersion. It, reports and agents are by node.
	runtimes map[string]string
	reports  map[string]signedReport
	agents   map[string]*corev1.Pod
	probed   map[name]*Probed
	// owners has the workload of each pod with a leak.
	owners map[name]string
	// missing names what the user may not list.
	missing []string
}

// name is that of a workload or a pod.
type name struct {
	namespace, name string
}

type signedReport struct {
	Report
	renewed time.Time
}

// Gather reads the pods' specs, and the chart's reports if there are any. It keeps to the
// workloads of a namespace, unless that is empty or is the chart's own.
func Gather(ctx context.Context, client *rest.RESTClient, namespace string) (Fleet, error) {
	c := cluster{
		client:    client,
		namespace: namespace,
		runtimes:  map[string]string{},
		reports:   map[string]signedReport{},
		agents:    map[string]*corev1.Pod{},
		probed:    map[name]*Probed{},
		owners:    map[name]string{},
	}
	for _, read := range []func(context.Context) error{c.readNodes, c.readChart, c.readPods} {
		if err := read(ctx); err != nil {
			return Fleet{}, err
		}
	}
	return c.summarize(time.Now()), nil
}

// tolerate notes that the user may not list something, and returns any other error.
func (c *cluster) tolerate(what string, err error) error {
	if apierrors.IsForbidden(err) {
		c.missing = append(c.missing, what)
		return nil
	}
	if err != nil {
		return fmt.Errorf("list %s: %w", what, err)
	}
	return nil
}

func (c *cluster) get(namespace, resource string) *rest.Request {
	return c.client.Get().NamespaceIfScoped(namespace, namespace != "").Resource(resource)
}

func (c *cluster) readNodes(ctx context.Context) error {
	type node struct {
		Metadata struct{ Name string }
		Status   struct {
			NodeInfo struct{ ContainerRuntimeVersion string }
		}
	}
	err := each(ctx, func() *rest.Request { return c.get("", "nodes") }, func(n *node) {
		c.runtimes[n.Metadata.Name] = n.Status.NodeInfo.ContainerRuntimeVersion
	})
	return c.tolerate("nodes", err)
}

func (c *cluster) hasChart() bool {
	return len(c.reports)+len(c.agents) > 0
}

// readChart looks in the chosen namespace first, and then in all.
func (c *cluster) readChart(ctx context.Context) error {
	if c.namespace != "" {
		if err := c.readChartIn(ctx, c.namespace); err != nil {
			return err
		}
		if c.hasChart() {
			c.namespace = ""
			return nil
		}
	}
	return c.readChartIn(ctx, "")
}

func (c *cluster) readChartIn(ctx context.Context, namespace string) error {
	var leases []coordinationv1.Lease
	podsErr := each(ctx, func() *rest.Request { return c.get(namespace, "pods").Param("labelSelector", agentSelector) }, func(pod *corev1.Pod) {
		if c.agents[pod.Spec.NodeName] == nil || agentRuns(pod) {
			c.agents[pod.Spec.NodeName] = pod
		}
	})
	leasesErr := each(ctx, func() *rest.Request {
		return c.client.Get().AbsPath(Leases).NamespaceIfScoped(namespace, namespace != "").Resource("leases").Param("labelSelector", ReportLabel)
	}, func(lease *coordinationv1.Lease) { leases = append(leases, *lease) })
	// Where nothing is found, the search in all namespaces will say what it may not list.
	if namespace != "" && len(c.agents)+len(leases) == 0 {
		return nil
	}
	return errors.Join(c.tolerate("the chart's pods", podsErr), c.tolerate("the chart's leases", leasesErr), c.addReports(leases))
}

func (c *cluster) addReports(leases []coordinationv1.Lease) error {
	for _, lease := range leases {
		// Anyone with a namespace can write such a Lease, so none may silently replace another.
		if other := leases[0].Namespace; lease.Namespace != other {
			return fmt.Errorf("there are reports in the namespaces %s and %s: choose the chart's with --namespace", other, lease.Namespace)
		}
		if lease.Spec.HolderIdentity == nil || lease.Spec.RenewTime == nil {
			continue
		}
		r := signedReport{renewed: lease.Spec.RenewTime.Time}
		if err := json.Unmarshal([]byte(lease.Annotations[ReportAnnotation]), &r.Report); err != nil {
			r.Report = Report{Mode: ModeUnknown, Problems: []string{"its report cannot be read: " + err.Error()}}
		}
		c.reports[*lease.Spec.HolderIdentity] = r
		for _, leak := range r.Leaks {
			c.owners[name{leak.Namespace, leak.Pod}] = "Pod/" + leak.Pod
		}
	}
	return nil
}

// readPods keeps no pod, only each workload's sums.
func (c *cluster) readPods(ctx context.Context) error {
	err := each(ctx, func() *rest.Request {
		return c.get(c.namespace, "pods").Param("fieldSelector", "status.phase!=Succeeded,status.phase!=Failed")
	}, c.addPod)
	return c.tolerate("pods", err)
}

func (c *cluster) addPod(pod *podSpec) {
	if self := (name{pod.Metadata.Namespace, pod.Metadata.Name}); c.owners[self] != "" {
		c.owners[self] = pod.workload()
	}
	own, isProbed := pod.probed(c.runtimes[pod.Spec.NodeName])
	if !isProbed || pod.Spec.NodeName == "" {
		return
	}
	own.Name = pod.workload()
	if sum := c.probed[name{own.Namespace, own.Name}]; sum != nil {
		sum.add(own)
	} else {
		c.probed[name{own.Namespace, own.Name}] = &own
	}
}

func agentRuns(pod *corev1.Pod) bool {
	return pod != nil && pod.DeletionTimestamp == nil && len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].State.Running != nil
}
