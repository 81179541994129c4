package index

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

var (
	// ErrNoMatch means that a reference fits no running container.
	ErrNoMatch = errors.New("no running container has that id or name")
	// ErrAmbiguous means that it fits several.
	ErrAmbiguous = errors.New("more than one running container fits")
)

// maxListed is how many candidates an error names.
const maxListed = 5

// Find returns the running container that a person means by NAME, POD/NAME,
// NAMESPACE/POD/NAME or, failing those, an id or its beginning. The id may
// have the scheme that a pod's status gives it.
func (x *Index) Find(ctx context.Context, reference string) (*Container, error) {
	pods, err := x.runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	if err != nil {
		return nil, fmt.Errorf("list pods: %w", err)
	}
	containers, err := x.runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
	}})
	if err != nil {
		return nil, fmt.Errorf("list containers: %w", err)
	}
	podNames := map[string]string{}
	for _, p := range pods.GetItems() {
		podNames[p.GetId()] = p.GetMetadata().GetNamespace() + "/" + p.GetMetadata().GetName()
	}
	name := func(c *runtimeapi.Container) string {
		return podNames[c.GetPodSandboxId()] + "/" + c.GetMetadata().GetName()
	}
	id := reference
	if _, rest, ok := strings.Cut(reference, "://"); ok {
		id = rest
	}

	var byName, byID []*runtimeapi.Container
	for _, c := range containers.GetContainers() {
		if strings.HasSuffix("/"+name(c), "/"+reference) {
			byName = append(byName, c)
		} else if id != "" && strings.HasPrefix(c.GetId(), id) {
			byID = append(byID, c)
		}
	}
	found := byName
	if len(found) == 0 {
		found = byID
	}
	switch len(found) {
	case 0:
		return nil, fmt.Errorf("%q: %w", reference, ErrNoMatch)
	case 1:
		return x.Lookup(ctx, found[0].GetId())
	}
	names := make([]string, len(found))
	for i, c := range found {
		names[i] = name(c)
	}
	slices.Sort(names)
	return nil, fmt.Errorf("%q: %w, such as %q", reference, ErrAmbiguous, names[:min(len(names), maxListed)])
}
