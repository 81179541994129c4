package shim

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/internal/admin"
	"github.com/criguard/criguard/shim/internal/probes"
	"github.com/criguard/criguard/shim/state"
)

const (
	// The record is saved every saveInterval, and after a timeout: saveBurst times at once, and then once a minute.
	saveInterval = 5 * time.Minute
	saveBurst    = 5
	// saveLag lets a timeout's run end, and those of other probes with it.
	saveLag = time.Second
	// diskTimeout is how long a start, an upgrade or an exit waits for the file.
	diskTimeout = 3 * time.Second
)

// recordFile keeps the record of probes and timeouts for the next criguard. No call waits for it.
type recordFile struct {
	path     string
	record   *probes.Recorder
	problems *admin.Problems
	log      *zap.Logger

	writing sync.Mutex
	waiting atomic.Bool
	// paused is set while the file may be a successor's.
	paused atomic.Bool
}

func newRecordFile(path string, record *probes.Recorder, problems *admin.Problems, log *zap.Logger) *recordFile {
	return &recordFile{path: path, record: record, problems: problems, log: log}
}

func (f *recordFile) load(seamless bool) {
	read := make(chan []byte, 1)
	err := briefly(func() error {
		file, err := os.Open(f.path)
		if err != nil {
			return err
		}
		defer file.Close()
		data, err := io.ReadAll(io.LimitReader(file, probes.MaxStored))
		read <- data
		return err
	})
	if err == nil {
		err = rescue.Call(func() error { return f.record.Restore(<-read, seamless) })
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		f.log.Error("the record of probes and timeouts cannot be read, and starts afresh", zap.String("file", f.path), zap.Error(err))
	}
}

func (f *recordFile) run(ctx context.Context) {
	limit := rate.NewLimiter(rate.Every(time.Minute), saveBurst)
	for _, timedOut := f.record.History().After(math.MaxUint64); ; {
		select {
		case <-ctx.Done():
			return
		case <-timedOut:
		case <-time.After(saveInterval):
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(max(limit.Reserve().Delay(), saveLag)):
		}
		if _, timedOut = f.record.History().After(math.MaxUint64); !f.paused.Load() {
			f.save()
		}
	}
}

// pause saves the record for the last time, unless resume follows.
func (f *recordFile) pause() {
	if !f.paused.Swap(true) {
		f.save()
	}
}

func (f *recordFile) resume() {
	f.paused.Store(false)
}

func (f *recordFile) save() {
	_ = briefly(func() error {
		// A disk that hangs holds one goroutine here, and one more in line.
		if f.waiting.Swap(true) {
			return nil
		}
		f.writing.Lock()
		f.waiting.Store(false)
		defer f.writing.Unlock()
		data, err := f.record.Store()
		if err == nil {
			err = state.ReplaceFile(f.path, 0o600, func(file *os.File) error {
				_, err := file.Write(data)
				return err
			})
		}
		f.problems.Set("cannot save the record of probes and timeouts, so a restart would lose it", err)
		return nil
	})
}

// briefly gives up on waiting for f, which goes on.
func briefly(f func() error) error {
	done := make(chan error, 1)
	go func() { done <- rescue.Call(f) }()
	select {
	case err := <-done:
		return err
	case <-time.After(diskTimeout):
		return errors.New("the disk does not answer")
	}
}
