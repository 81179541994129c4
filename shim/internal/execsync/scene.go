package execsync

import (
	"time"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/forktag"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/proctree"
	"github.com/criguard/criguard/shim/config"
)

// A status travels in a header, and many gRPC clients take no more than 8 KiB.
const (
	maxProcesses    = 16
	maxArgsBytes    = 128
	maxCommandBytes = 256
)

// maxSurveyed bounds the time spent on a fork bomb before its kill begins.
const maxSurveyed = 512

// scene is a container's processes just before a kill.
type scene struct {
	table *proctree.Table
	// details are of the processes that are young enough to be the exec's.
	details map[proc.ID]detail
}

type detail struct {
	wait proc.Wait
	args []string
	// tag is read while the process lives, as the exec's may show nowhere else.
	tag *forktag.Tag
}

// survey returns nil if the container's processes cannot be seen.
func (r *request) survey() *scene {
	if r.container.Host == nil {
		return nil
	}
	table, err := proctree.ReadTable(r.container.Host.Cgroup)
	if err != nil {
		r.warn("cannot read the container's processes", err)
		return nil
	}
	s := &scene{table: table, details: map[proc.ID]detail{}}
	since := r.arrived.Add(-time.Second / 10)
	for _, p := range table.Processes {
		if len(s.details) == maxSurveyed || p.Start.Time().Before(since) {
			continue
		}
		d := detail{wait: proc.Waiting(p)}
		if r.opts.ShowArgs && p.State != "D" {
			// A process that has just exited has no arguments to show.
			d.args, _ = proc.Args(p.PID)
		}
		if r.settings.Daemons == config.KillDaemons {
			// The family reads it again, and reports a failure.
			d.tag, _ = r.opts.Tagger.Read(p.ID)
		}
		s.details[p.ID] = d
	}
	return s
}

// family returns the exec's, and puts its members in the scene, which may be nil, into f.
func (r *request) family(exec proctree.Exec, s *scene, f *finding) *proctree.Family {
	family := proctree.NewFamily(exec)
	if r.settings.Daemons == config.KillDaemons {
		family.IncludeDaemons(func(id proc.ID) (*forktag.Tag, error) {
			if s != nil && s.details[id].tag != nil {
				return s.details[id].tag, nil
			}
			return r.opts.Tagger.Read(id)
		})
	}
	if s != nil {
		members, err := family.MembersIn(s.table)
		r.warn("cannot tell all of the exec's processes", err)
		f.processes, f.count = s.describe(members), len(members)
	}
	return family
}

func (s *scene) describe(members []proc.Process) []*criguardv1.Process {
	var described []*criguardv1.Process
	for _, p := range members[:min(len(members), maxProcesses)] {
		d, ok := s.details[p.ID]
		if !ok {
			d.wait = proc.Waiting(p)
		}
		described = append(described, describeProcess(p, d))
	}
	return described
}

func describeProcess(p proc.Process, d detail) *criguardv1.Process {
	return &criguardv1.Process{
		Pid:         int32(p.PID),
		ParentPid:   int32(p.Parent),
		Program:     truncate(p.Name, maxNameBytes),
		Args:        truncateAll(d.args, maxArgsBytes),
		State:       p.State,
		WaitingOn:   d.wait.On,
		WaitChannel: d.wait.Channel,
	}
}
