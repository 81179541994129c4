package stats

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criguard/criguard/runtime/cgroup"
	"github.com/criguard/criguard/runtime/evictionsignal"
	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/runtime/proc"
)

const (
	// signalInterval is how often kubelet and the signals are looked at.
	signalInterval = 5 * time.Second
	// The search for a kubelet reads every process. While it finds none, it pauses for this long for each.
	searchPause    = 4 * time.Millisecond
	maxSearchPause = 30 * time.Second
	// restartWindow is how long after its loss a kubelet is expected back.
	restartWindow  = time.Minute
	imageFSTimeout = 5 * time.Second
)

// Signals watches kubelet's eviction signals against its thresholds.
type Signals struct {
	Kubelet *kubelet.Finder
	Mounts  cgroup.Mounts
	Images  runtimeapi.ImageServiceClient
	// Paused reports whether the watch is to leave the runtime and the node alone.
	Paused func() bool
	// Problem is told why kubelet's settings cannot be read, or nil.
	Problem func(error)
	Log     *zap.Logger

	mu sync.Mutex
	// settings is nil while kubelet's are unknown.
	settings *kubelet.Settings
	imageFS  string
	// crossed holds since when each threshold has stood.
	crossed map[threshold]time.Time
}

type threshold struct {
	signal string
	hard   bool
}

// Run logs each crossing of a threshold, until ctx ends.
func (s *Signals) Run(ctx context.Context) {
	var search, seen time.Time
	for {
		if s.Found() != nil {
			seen = time.Now()
		}
		if !s.Paused() {
			if time.Since(seen) < restartWindow || !time.Now().Before(search) {
				s.Update(ctx)
				search = time.Now().Add(min(time.Duration(proc.Count())*searchPause, maxSearchPause))
			}
			s.Read()
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(signalInterval):
		}
	}
}

// Update looks for kubelet and for the images' file system now.
func (s *Signals) Update(ctx context.Context) {
	settings, err := s.Kubelet.Settings(ctx)
	if errors.Is(err, kubelet.ErrNotFound) {
		err = nil
	}
	s.Problem(err)

	s.mu.Lock()
	if settings != s.settings && settings != nil {
		s.Log.Info("read kubelet's settings", zap.Int("pid", settings.PID), zap.Strings("files", settings.Files))
	}
	s.settings = settings
	known := s.imageFS != ""
	s.mu.Unlock()
	if known {
		return
	}

	ctx, cancel := context.WithTimeout(ctx, imageFSTimeout)
	defer cancel()
	// Like kubelet, take the first. A runtime that is away is asked again.
	if reply, _ := s.Images.ImageFsInfo(ctx, &runtimeapi.ImageFsInfoRequest{}); len(reply.GetImageFilesystems()) > 0 {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.imageFS = reply.GetImageFilesystems()[0].GetFsId().GetMountpoint()
	}
}

// Found returns kubelet's settings as of the last update, or nil if it found none.
func (s *Signals) Found() *kubelet.Settings {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.settings
}

// Node returns where the signals are read. Without a kubelet it has no thresholds.
func (s *Signals) Node() evictionsignal.Node {
	s.mu.Lock()
	defer s.mu.Unlock()
	return evictionsignal.Node{Mounts: s.Mounts, Kubelet: cmp.Or(s.settings, &kubelet.Settings{RootDir: kubelet.DefaultRootDir}), ImageFS: s.imageFS}
}

// Read returns the signals as they are now, those of memory first.
func (s *Signals) Read() []evictionsignal.Reading {
	node := s.Node()
	readings := node.Signals()

	s.mu.Lock()
	defer s.mu.Unlock()
	crossed := map[threshold]time.Time{}
	judge := func(reading evictionsignal.Signal, thresholds map[string]kubelet.Threshold, hard bool) *evictionsignal.Threshold {
		set, ok := thresholds[reading.Name]
		if !ok {
			return nil
		}
		t, key := &evictionsignal.Threshold{Value: set.Of(reading.Capacity), Grace: set.Grace}, threshold{reading.Name, hard}
		since, stood := s.crossed[key]
		stands := reading.Available < t.Value
		if stands != stood {
			since = time.Now()
			s.Log.Warn("an eviction signal has passed its threshold", zap.String("signal", reading.Name), zap.Bool("hard", hard),
				zap.Bool("below", stands), zap.Uint64("available", reading.Available), zap.Uint64("threshold", t.Value))
		}
		if stands {
			crossed[key], t.CrossedSince = since, since
		}
		return t
	}
	signals := make([]evictionsignal.Reading, len(readings))
	for i, reading := range readings {
		signals[i] = evictionsignal.Reading{Signal: reading, Hard: judge(reading, node.Kubelet.Hard, true), Soft: judge(reading, node.Kubelet.Soft, false)}
	}
	s.crossed = crossed
	return signals
}
