// Package control holds the configuration and the bypass, and gives each part the settings
// that are in force. Read control.go first.
package control

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/timestamppb"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/runtime/crio"
	"github.com/criguard/criguard/runtime/index"
	"github.com/criguard/criguard/runtime/kubelet"
	"github.com/criguard/criguard/runtime/rescue"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/describe"
	"github.com/criguard/criguard/shim/internal/journal"
	"github.com/criguard/criguard/shim/internal/pods"
	"github.com/criguard/criguard/shim/internal/problems"
	"github.com/criguard/criguard/shim/state"
)

// That many crashes within crashWindow switch the bypass on.
const (
	maxCrashes  = 5
	crashWindow = 2 * time.Minute
)

// Options configure a Control.
type Options struct {
	// File is empty if there is none. Load, unless nil, stands in for reading it.
	File string
	Load func() (config.Config, error)
	// StartAllowance, unless nil, replaces the file's default.
	StartAllowance *time.Duration
	StateDir       state.Dir
	// Kubeconfig is empty if there is to be no pod watch. NodeName is found out if it is empty.
	Kubeconfig, NodeName string
	Log                  *zap.Logger
}

// Control holds what an operator can change while criguard runs: the
// configuration and the bypass. Reading it never waits for the disk.
type Control struct {
	// checkpoints counts the calls in flight that take one.
	checkpoints atomic.Int32
	file        string
	load        func() (config.Config, error)
	// flags beat the file's defaults, but not its rules.
	flags []config.Override
	dir   state.Dir
	log   *zap.Logger
	*features
	// Node returns the runtime's name and kubelet's settings, as far as they are known. Set it before any call is served.
	Node func() (runtime string, k *kubelet.Settings)
	// Pods is the pod watch, which rules depend on.
	Pods *pods.View

	reloading sync.Mutex
	current   atomic.Pointer[configuration]

	switching sync.Mutex
	bypass    atomic.Bool
	// saved is what the state directory was last known to say.
	saved bool
}

// configuration is the outcome of the readings so far.
type configuration struct {
	config.Config
	// loaded is when Config was read, or zero if no reading has succeeded.
	loaded time.Time
	// err is why the latest reading failed.
	err error
}

// New returns a control that only has calls forwarded, until Reload.
func New(opts Options, problems *problems.List) (*Control, error) {
	c := &Control{file: opts.File, dir: opts.StateDir, log: opts.Log, features: newFeatures(problems)}
	c.Node = func() (string, *kubelet.Settings) { return "", nil }
	c.Pods = pods.New(pods.Options{Kubeconfig: opts.Kubeconfig, NodeName: opts.NodeName, Problem: func(err error) {
		problems.Set("the node's pods cannot be watched, so criguard knows less of them and may write no events", err)
	}})
	switch c.load = opts.Load; {
	case c.load != nil:
	case c.file != "":
		c.load = func() (config.Config, error) { return config.Load(c.file) }
	default:
		c.load = func() (config.Config, error) { return config.Default(), nil }
	}
	if opts.StartAllowance != nil {
		flag, err := config.Set(config.StartAllowanceKey, opts.StartAllowance.String(), "--start-allowance")
		if err != nil {
			return nil, err
		}
		c.flags = append(c.flags, flag)
	}
	c.current.Store(&configuration{})
	return c, nil
}

// FollowFile takes up a bypass that was left on, or that was switched without
// the admin API. A switch that could not be saved stays as it is.
func (c *Control) FollowFile() {
	c.switching.Lock()
	defer c.switching.Unlock()
	on, err := c.dir.Bypassed()
	c.problems.Set("cannot tell whether the bypass was left on", err)
	if err != nil || on == c.saved {
		return
	}
	c.saved = on
	c.bypass.Store(on)
	c.provide(c.InForce)
	c.log.Warn("the state directory has switched the bypass", zap.Bool("on", on))
	c.tellCrashes(on && c.dir.Crashed())
}

// CheckCrashes switches the bypass on if criguard keeps crashing.
func (c *Control) CheckCrashes(records *journal.Journal) {
	if records.Crashes(crashWindow) < maxCrashes {
		return
	}
	// SetBypass logs a state directory that cannot be written.
	_ = c.dir.SaveCrashed()
	_ = c.SetBypass(true)
	c.tellCrashes(true)
	records.ForgetCrashes()
}

func (c *Control) tellCrashes(crashed bool) {
	var err error
	if crashed {
		err = fmt.Errorf("it crashed %d times within %s; see its log, then run 'criguard bypass off'", maxCrashes, crashWindow)
	}
	c.problems.Set("criguard has switched its bypass on, so calls are only forwarded", err)
}

// Reload keeps the settings in force if the file is bad.
func (c *Control) Reload() {
	c.reloading.Lock()
	defer c.reloading.Unlock()
	var (
		file config.Config
		next = *c.current.Load()
	)
	// A file that makes its reader panic would do so at every start.
	next.err = rescue.Call(func() (err error) {
		file, err = c.load()
		return err
	})
	if next.err == nil {
		next.Config, next.loaded = file, time.Now()
		next.Exec.Defaults = slices.Concat(next.Exec.Defaults, c.flags)
	}
	c.current.Store(&next)
	c.provide(c.InForce)

	switch {
	case next.loaded.IsZero():
		c.log.Error("BAD CONFIGURATION: NO TIMEOUT IS ENFORCED, calls are only forwarded; fix the file, and send SIGHUP or restart", zap.Error(next.err))
	case next.err != nil:
		c.log.Error("bad configuration: the previous settings stay in force", zap.Error(next.err))
	case c.file != "":
		c.log.Info("configuration loaded", zap.String("file", c.file),
			zap.String("mode", string(next.Exec.Base().Mode)), zap.Int("rules", len(next.Exec.Rules)))
	}
}

// ConfigError returns why the latest reading of the file failed, or nil.
func (c *Control) ConfigError() error {
	return c.current.Load().err
}

// SetBypass takes effect even if it returns an error, which means that a
// restart would undo it.
func (c *Control) SetBypass(on bool) error {
	// Switching on must not wait behind a save that hangs.
	if on {
		c.bypass.Store(true)
	}
	c.switching.Lock()
	defer c.switching.Unlock()
	c.bypass.Store(on)
	err := c.dir.SaveBypass(on)
	if err == nil {
		c.saved = on
	}
	c.provide(c.InForce)
	c.log.Warn("the bypass was switched", zap.Bool("on", on), zap.Error(err))
	if !on {
		c.tellCrashes(false)
	}
	return err
}

// State says whether criguard does more than forward calls.
func (c *Control) State() criguardv1.State {
	switch {
	case c.bypass.Load():
		return criguardv1.State_STATE_BYPASSED
	case c.current.Load().loaded.IsZero():
		return criguardv1.State_STATE_BAD_CONFIG
	default:
		return criguardv1.State_STATE_ACTIVE
	}
}

// InForce reports whether the settings of some container satisfy want.
func (c *Control) InForce(want func(config.Settings) bool) bool {
	return c.State() == criguardv1.State_STATE_ACTIVE && c.current.Load().Exec.Anywhere(want)
}

// Bypassed reports whether the bypass is on.
func (c *Control) Bypassed() bool {
	return c.bypass.Load()
}

// UseForkTags says that the runtime's execs cannot be tagged, so that only eBPF finds their daemons.
func (c *Control) UseForkTags() {
	c.needsForkTags.Store(true)
	c.provide(c.InForce)
}

// policy returns the file's, with the defaults that depend on the node.
func (c *Control) policy() config.Policy {
	policy := c.current.Load().Exec
	// Such a kubelet discards criguard's error, but counts the exit code with which CRI-O answers a timeout.
	if runtime, k := c.Node(); runtime == crio.RuntimeName && k.DiscardsTimeouts() {
		return policy.WithDefaultReport(config.AsExitCode, "default on CRI-O while kubelet's "+kubelet.ProbeGate+" gate is off")
	}
	return policy
}

// Settings returns those in force for a container.
func (c *Control) Settings(container *index.Container) config.Settings {
	return c.policy().Resolve(c.subject(container))
}

// nodeSettings is Settings without the pod's own annotations, which bear only on its execs.
func (c *Control) nodeSettings(container *index.Container) config.Settings {
	subject := c.subject(container)
	subject.PodAnnotations = nil
	return c.policy().Resolve(subject)
}

// Stats returns the settings of the stats calls.
func (c *Control) Stats() config.Stats {
	if c.State() != criguardv1.State_STATE_ACTIVE {
		return config.Stats{Off: true}
	}
	return c.current.Load().Stats
}

// Eviction returns the settings of preemption.
func (c *Control) Eviction() config.Eviction {
	if c.State() != criguardv1.State_STATE_ACTIVE {
		return config.Eviction{Mode: config.Off}
	}
	return c.current.Load().Eviction
}

// Health returns the settings of the health checks, which hold under the bypass too.
func (c *Control) Health() config.Health {
	return c.current.Load().Health
}

// Circuit returns the settings of the short circuit.
func (c *Control) Circuit() config.Circuit {
	if c.State() != criguardv1.State_STATE_ACTIVE {
		return config.Circuit{}
	}
	return c.current.Load().Circuit
}

// Explain returns a container's settings, and where each came from.
func (c *Control) Explain(container *index.Container) []config.Setting {
	return c.policy().Explain(c.subject(container))
}

func (c *Control) subject(container *index.Container) config.Subject {
	pod := c.Pods.Pod(container.Pod)
	subject := config.Subject{Namespace: container.Pod.Namespace, Container: container.Name, PodLabels: pod.CurrentLabels(container.Pod)}
	if pod != nil {
		subject.PodAnnotations = pod.Annotations
	}
	return subject
}

// Config describes the configuration in force.
func (c *Control) Config() *criguardv1.Config {
	current := c.current.Load()
	described := &criguardv1.Config{Path: c.file}
	if current.err != nil {
		described.Error = strings.ToValidUTF8(current.err.Error(), "?")
	}
	if !current.loaded.IsZero() {
		described.Loaded = timestamppb.New(current.loaded)
		described.Mode = describe.Mode(current.Exec.Base().Mode)
		described.Rules = uint32(len(current.Exec.Rules))
		described.ReportsErrors = c.policy().ReportsErrors()
	}
	return described
}

// Mode returns a container's, or off while calls are only forwarded.
func (c *Control) Mode(container *index.Container) config.Mode {
	if c.State() != criguardv1.State_STATE_ACTIVE {
		return config.Off
	}
	return c.nodeSettings(container).Mode
}

// BeginCheckpoint notes that one is being taken, until end is called.
func (c *Control) BeginCheckpoint() (end func()) {
	c.checkpoints.Add(1)
	return func() { c.checkpoints.Add(-1) }
}

// Close unloads the eBPF program.
func (c *Control) Close() {
	c.tagger.Unload()
}

// Checkpointing reports whether a checkpoint is being taken through criguard.
func (c *Control) Checkpointing() bool {
	return c.checkpoints.Load() > 0
}
