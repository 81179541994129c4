package cri

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const probeTimeout = 2 * time.Second

// ErrAmbiguous means that more than one runtime answers.
var ErrAmbiguous = errors.New("more than one container runtime is running")

// Locator settles on the socket of the node's runtime, and keeps to it:
// moving kubelet to another runtime would lose it every pod.
type Locator struct {
	own string

	mu         sync.Mutex
	candidates []string
}

// NewLocator chooses among candidates, never taking own, criguard's socket.
// A single candidate is taken without a search.
func NewLocator(candidates []string, own string) *Locator {
	return &Locator{own: own, candidates: slices.Clone(candidates)}
}

// Locate returns the runtime's socket. While there is a choice, that is the
// one candidate that serves CRI; Docker's containerd, for one, does not.
func (l *Locator) Locate(ctx context.Context) (string, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.candidates) > 1 {
		serving := slices.DeleteFunc(slices.Clone(l.candidates), func(path string) bool {
			return SameSocket(path, l.own) || !servesCRI(ctx, path)
		})
		serving = slices.CompactFunc(serving, SameSocket)
		switch len(serving) {
		case 0:
			return "", fmt.Errorf("no container runtime answers at %s", strings.Join(l.candidates, ", "))
		case 1:
			l.candidates = serving
		default:
			return "", fmt.Errorf("%w (%s)", ErrAmbiguous, strings.Join(serving, ", "))
		}
	}
	return l.candidates[0], NotSelf(l.candidates[0], l.own)
}

func servesCRI(ctx context.Context, path string) bool {
	conn, err := Dial(path)
	if err != nil {
		return false
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	_, err = runtimeapi.NewRuntimeServiceClient(conn).Version(ctx, &runtimeapi.VersionRequest{})
	return err == nil
}
