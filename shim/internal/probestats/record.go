// Package probestats sums up the runs of one probe: how long they take, how many
// fail in a row, and how many would if timeouts were enforced. It does no I/O,
// and a Record does not grow with the number of runs.
package probestats

import "time"

const (
	// defaultPeriod is kubelet's, and stands in until the probe's is known.
	defaultPeriod = 10 * time.Second
	// headroom is the factor between the 99th percentile and the suggested timeout.
	headroom = 2
)

// Result is how a run ended.
type Result int

const (
	// Passed is exit status 0.
	Passed Result = iota
	// Failed is any other exit status.
	Failed
	// TimedOut is a timeout, criguard's or the runtime's.
	TimedOut
	// Errored means that the runtime could not run the command. kubelet ignores it.
	Errored
	// Abandoned means that there is no verdict on the command: the caller
	// left, or the runtime was away.
	Abandoned
)

// Span is how long a command ran, from its start.
type Span struct {
	Length time.Duration
	// AtLeast is true if the command was cut off, so that it needed longer.
	AtLeast bool
}

// Run is one run of a probe.
type Run struct {
	Arrived, Answered time.Time
	// Ran is nil if the command did not start.
	Ran *Span
	// Result is what the caller was told, and Enforced what it would have been
	// told under enforcement.
	Result, Enforced Result
	// Due is when enforcement would have answered, if it would have stepped in.
	Due time.Time
}

// Record is not safe for concurrent use.
type Record struct {
	timeout time.Duration

	runs, timeouts uint64
	spans          histogram
	cadence        cadence
	seen, enforced streak
	errors         errorStreak
}

// New returns the record of a probe with the given timeout.
func New(timeout time.Duration) *Record {
	return &Record{timeout: timeout}
}

// Arrive notes a call. Add must follow.
func (r *Record) Arrive(at time.Time) {
	r.cadence.add(at)
}

// Add notes how a call ended.
func (r *Record) Add(run Run) {
	r.runs++
	if run.Ran != nil {
		r.spans.add(*run.Ran)
		r.errors = errorStreak{}
	}
	if run.Enforced == TimedOut {
		r.timeouts++
	}
	r.cadence.end(run)
	r.seen.add(run, run.Result, r.cadence.period, 0)

	// Under enforcement kubelet would have gone on probing while this run hung.
	cycle, overrun := r.cadence.period, time.Duration(0)
	if !run.Due.IsZero() {
		overrun = max(run.Answered.Sub(run.Due), 0)
		if cycle > 0 {
			cycle = max(cycle, run.Due.Sub(run.Arrived))
		}
	}
	r.enforced.add(run, run.Enforced, cycle, overrun)
}

// Runs returns how many calls have ended.
func (r *Record) Runs() uint64 {
	return r.runs
}

// Summary is a Record at one moment.
type Summary struct {
	// Timeout is the probe's own.
	Timeout time.Duration
	// Period is zero until three calls have come at even intervals.
	Period time.Duration
	// Timeouts counts the runs that criguard failed, or would have.
	Runs, Timeouts uint64
	// These are nil until a command has started. The percentiles are at most 9% too high.
	P50, P99, Longest *Span
	// Suggested is a timeout in whole seconds, never below the present one.
	Suggested *Span
	// InARow is the longest run of failures that the caller saw, and
	// EnforcedInARow the longest that it would have seen under enforcement.
	// Runs of failures with no timeout in them are left out: they are the same either way.
	InARow, EnforcedInARow int
}

// Summary returns the record so far.
func (r *Record) Summary() Summary {
	s := Summary{
		Timeout: r.timeout, Period: r.cadence.period, Runs: r.runs, Timeouts: r.timeouts,
		P50: r.spans.percentile(50), P99: r.spans.percentile(99), Longest: r.spans.percentile(100),
		InARow: r.seen.longest, EnforcedInARow: r.enforced.longest,
	}
	if s.P99 != nil {
		needed := (headroom*s.P99.Length + time.Second - 1).Truncate(time.Second)
		s.Suggested = &Span{Length: max(needed, r.timeout), AtLeast: s.P99.AtLeast}
	}
	return s
}
