// Package problems keeps what is wrong with criguard or its node now, for status and the log.
package problems

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"go.uber.org/zap"
)

// A List holds the parts of criguard that do not work. It is safe for concurrent use.
type List struct {
	log *zap.Logger

	mu     sync.Mutex
	causes map[string]string
}

// New returns an empty list.
func New(log *zap.Logger) *List {
	return &List{log: log, causes: map[string]string{}}
}

// Set records that problem stands because of err, or that it does not if err
// is nil. It logs only a change.
func (p *List) Set(problem string, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch cause, stood := p.causes[problem]; {
	case err == nil && stood:
		delete(p.causes, problem)
		p.log.Info("a problem is over", zap.String("problem", problem))
	case err != nil && cause != err.Error():
		p.causes[problem] = err.Error()
		p.log.Error(problem, zap.Error(err))
	}
}

// All returns each problem that stands, with its cause, in alphabetical order.
func (p *List) All() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	problems := slices.Sorted(maps.Keys(p.causes))
	for i, problem := range problems {
		problems[i] = strings.ToValidUTF8(problem+": "+p.causes[problem], "?")
	}
	return problems
}
