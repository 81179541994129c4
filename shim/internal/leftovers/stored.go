package leftovers

import (
	"context"
	"fmt"
	"time"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/proc"
	"github.com/criguard/criguard/runtime/process"
	"github.com/criguard/criguard/runtime/proctree"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/probestats"
)

// keyLayout is that of a journal record's key, which is a stored format: the
// probe's key, the exec's tag, its monitor's pid, and 1 if that is a resident runner.
const keyLayout = "%016x%016x%08x%01x"

// storedKey is what a record holds besides its checkpoint's own fields.
type storedKey struct {
	probe    probestats.Key
	tag      proctree.Tag
	monitor  int
	resident uint8
}

func (k storedKey) String() string {
	return fmt.Sprintf(keyLayout, uint64(k.probe), uint64(k.tag), k.monitor, k.resident)
}

func parseKey(text string) (k storedKey, ok bool) {
	_, err := fmt.Sscanf(text, keyLayout, &k.probe, &k.tag, &k.monitor, &k.resident)
	return k, err == nil && k.String() == text
}

func overdueContent(p Probe, o Overdue, grace time.Duration) journal.Content {
	key := storedKey{probe: p.Key, tag: o.Exec.Tag, monitor: o.Exec.Monitor}
	if o.Exec.Resident {
		key.resident = 1
	}
	return journal.Content{Time: proc.Now().Add(grace), Container: p.Container.ID, Checkpoint: process.Checkpoint{
		Key: key.String(), NotBefore: o.Exec.NotBefore, Leader: o.Exec.Leader, Started: o.Exec.NotAfter, Exited: o.Exited,
	}}
}

func sparedContent(p Probe, run sparedRun) journal.Content {
	key := storedKey{probe: p.Key, tag: run.tag}
	return journal.Content{Container: p.Container.ID, Checkpoint: process.Checkpoint{Key: key.String(), Leader: run.oldest.PID, Started: run.oldest.Start}}
}

// Resume goes on from an earlier criguard's record of kind [journal.Overdue] or
// [journal.Spared], which entry now holds. o has the settings, the tags and the log.
// It returns once criguard is done with the run's processes.
func (k *Keeper) Resume(ctx context.Context, c *index.Container, record journal.Record, entry *journal.Entry, o Overdue) {
	from := record.Checkpoint
	key, ok := parseKey(from.Key)
	if !ok || c.Host == nil {
		entry.Remove()
		return
	}
	p := Probe{Container: c, Key: key.probe}
	if record.Kind == journal.Spared {
		k.spare(p, sparedRun{tag: key.tag, oldest: proc.ID{PID: from.Leader, Start: from.Started}}, true)
		entry.Remove()
		return
	}

	o.Exec = proctree.Exec{
		Host: *c.Host, Leader: from.Leader, NotBefore: from.NotBefore, NotAfter: from.Started,
		Tag: key.tag, Monitor: key.monitor, Resident: key.resident == 1,
	}
	o.Exited = from.Exited
	o.Inherited = true
	f := k.NewFollower(p, o)
	f.run = k.Open(p, criguardv1.DelayCause_DELAY_CAUSE_LEAKED_PROCESSES)
	defer f.run.Close()
	f.entry = entry
	// The record does not say when the grace began. It was no later than now.
	f.began = time.Now()
	f.begin(record.Time.Until())
	f.follow(ctx, f.stopLeader)
}
