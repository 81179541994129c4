package proctree

import (
	"errors"

	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/proc"
)

// Tags is [forktag.Tagger.Read].
type Tags func(proc.ID) (*forktag.Tag, error)

// IncludeDaemons makes a member of every process that has the exec's tag.
func (f *Family) IncludeDaemons(tags Tags) {
	f.tags = tags
}

// daemons returns the processes that only their tag ties to the exec.
func (f *Family) daemons(r *reading) ([]proc.Process, error) {
	var errs error
	read := func(p proc.Process) *forktag.Tag {
		tag, err := f.tags(p.ID)
		errs = errors.Join(errs, err)
		return tag
	}
	// A stranger can be handed the exec's pipe, but cannot join its session.
	for _, p := range r.filter(r.inSession) {
		if f.tag != nil {
			break
		}
		// An older tag is one that the runtime passed down, and the app may share it.
		if tag := read(p); tag != nil && tag.Start() >= r.notBefore {
			f.tag = tag
		}
	}
	if f.tag == nil {
		return nil, errs
	}
	daemons := r.filter(func(p proc.Process) bool {
		if r.tied.has(p.PID) || !r.eligible(p) {
			return false
		}
		tag := read(p)
		return tag != nil && *tag == *f.tag
	})
	return daemons, errs
}
