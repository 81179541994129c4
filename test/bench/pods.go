package main

import (
	"context"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/criguard/criguard/test/node"
)

// waitTimeout bounds any one step, so that a hang is an error.
const waitTimeout = 2 * time.Minute

func podName(i int) string {
	return fmt.Sprintf("storefront-7c9f6d5b84-%05d", i)
}

func podUID(i int) string {
	return fmt.Sprintf("3f2b8c1e-5d4a-4e7b-9a60-%012d", i)
}

// kubeletLabels and kubeletAnnotations are those that kubelet gives a
// container. They are most of the bytes of a list.
func kubeletLabels(i int) map[string]string {
	return map[string]string{
		"io.kubernetes.container.name": node.ContainerName,
		"io.kubernetes.pod.name":       podName(i),
		"io.kubernetes.pod.namespace":  node.Namespace,
		"io.kubernetes.pod.uid":        podUID(i),
	}
}

func kubeletAnnotations(i int) map[string]string {
	return map[string]string{
		"io.kubernetes.container.hash":                     fmt.Sprintf("%08x", i),
		"io.kubernetes.container.ports":                    `[{"name":"http","containerPort":8080,"protocol":"TCP"}]`,
		"io.kubernetes.container.restartCount":             "0",
		"io.kubernetes.container.terminationMessagePath":   "/dev/termination-log",
		"io.kubernetes.container.terminationMessagePolicy": "File",
		"io.kubernetes.pod.terminationGracePeriod":         "30",
	}
}

// startPods does nothing if they run already.
func (b *bench) startPods(ctx context.Context) error {
	if b.pods != nil {
		return nil
	}
	b.progress(fmt.Sprintf("Starting %d pods", b.podCount))
	b.pods = make([]*node.Container, b.podCount)
	return inParallel(ctx, len(b.pods), func(ctx context.Context, i int) (err error) {
		b.pods[i], err = b.node.RunPod(ctx, node.PodOptions{Labels: kubeletLabels(i), Annotations: kubeletAnnotations(i)})
		return err
	})
}

func (b *bench) removePods(ctx context.Context) error {
	pods := b.pods
	if b.pods = nil; pods != nil {
		b.progress("Removing the pods")
	}
	return inParallel(ctx, len(pods), func(ctx context.Context, i int) error { return pods[i].Remove(ctx) })
}

// inParallel does n steps, enough at a time to keep the cores busy.
func inParallel(ctx context.Context, n int, step func(context.Context, int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(min(2*runtime.NumCPU(), 16))
	for i := range n {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, waitTimeout)
			defer cancel()
			return step(ctx, i)
		})
	}
	return group.Wait()
}
