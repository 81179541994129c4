package containerd

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/runtime/proctree"
)

// state is what the next criguard needs to know of an exec. It is the name of
// the exec's directory, so it exists before the exec does, and changes atomically.
// The checkpoint's key is the exec id.
type state struct {
	format      string
	containerID string
	timeout     time.Duration
	process.Checkpoint
	// probe and callerDeadline are as in [process.OrphanedExec].
	probe          uint64
	callerDeadline proc.Ticks
}

// A name is a format and six fields, with commas between them. The format
// withCaller has two more. These layouts have spaces for the commas.
const (
	withCaller, withoutCaller, ofAttached = "v2", "v1", "a1"

	stateLayout  = "%s %s %s %d %d %d %d"
	callerLayout = " %d %d"
)

// attached is true of an exec that has a standard input, and no deadline.
func (s state) attached() bool {
	return s.timeout == 0
}

// newState makes an exec id of the same form as those of containerd's CRI service.
func newState(r process.Request) state {
	var id [32]byte
	_, _ = rand.Read(id[:]) // it never fails
	s := state{format: withCaller, containerID: r.Container.ID, timeout: r.Timeout, probe: r.Probe}
	s.NotBefore = proc.Now()
	s.Key = hex.EncodeToString(id[:])
	if s.attached() {
		s.format = ofAttached
	}
	if !r.CallerDeadline.IsZero() {
		s.callerDeadline = s.NotBefore.Add(max(time.Until(r.CallerDeadline), 0))
	}
	return s
}

// tag follows from the exec id, so it needs no record of its own.
func (s state) tag() proctree.Tag {
	random, _ := strconv.ParseUint(s.Key[:min(len(s.Key), 16)], 16, 64)
	return proctree.TagFrom(random)
}

func (s state) name() string {
	name := fmt.Sprintf(stateLayout, s.format, s.containerID, s.Key, s.timeout, s.NotBefore, s.Leader, s.Started)
	if s.format == withCaller {
		name += fmt.Sprintf(callerLayout, s.probe, s.callerDeadline)
	}
	return strings.ReplaceAll(name, " ", ",")
}

func parseState(name string) (s state, ok bool) {
	fields := strings.NewReader(strings.ReplaceAll(name, ",", " "))
	_, err := fmt.Fscanf(fields, stateLayout, &s.format, &s.containerID, &s.Key, &s.timeout, &s.NotBefore, &s.Leader, &s.Started)
	if err != nil {
		return s, false
	}
	switch s.format {
	case withCaller:
		_, err = fmt.Fscanf(fields, callerLayout, &s.probe, &s.callerDeadline)
	case withoutCaller, ofAttached:
		// Its caller counts as gone from the first.
		s.callerDeadline = s.NotBefore
	default:
		return s, false
	}
	return s, err == nil && s.name() == name
}

// idOf is far cheaper than parseState.
func idOf(name string) string {
	if fields := strings.SplitN(name, ",", 4); len(fields) == 4 {
		return fields[2]
	}
	return ""
}

// mayBeUnlocked is true of an exec so new that the criguard which makes its directory may have yet to lock that.
func (s state) mayBeUnlocked() bool {
	return s.NotBefore.Until() > -time.Second
}
