package journal

import (
	"context"
	"slices"
	"time"

	"github.com/criguard/criguard/runtime/clock"
	"github.com/criguard/criguard/runtime/rescue"
)

const (
	// followInterval is how soon another process's stop is known.
	followInterval = time.Second
	// firstReadTimeout is how long a start waits for a disk that hangs.
	firstReadTimeout = time.Second
)

// FollowStops keeps what [Journal.Stops] returns up to date, in the background, until
// ctx ends. Nothing waits for that work, as the disk may hang.
func (j *Journal) FollowStops(ctx context.Context) {
	firstRead := make(chan struct{})
	rescue.Go(func() {
		j.readStops()
		close(firstRead)
		for clock.Sleep(ctx, followInterval) {
			j.readStops()
		}
	})
	clock.Await(firstRead, firstReadTimeout)
}

func (j *Journal) readStops() {
	var current []Record
	for _, r := range j.Others(Stop, Deletion) {
		if r.Time.Until() > 0 {
			current = append(current, r)
		} else {
			j.Drop(r)
		}
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.stops = current
}

// Stops returns other processes' records of the kind Stop or Deletion whose time has
// yet to come. It does not touch the disk.
func (j *Journal) Stops(kind Kind) []Record {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(j.stops), func(r Record) bool { return r.Kind != kind || r.Time.Until() <= 0 })
}
