package shim

import (
	"strings"
	"testing"

	"go.uber.org/zap"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
	"github.com/criguard/criguard/shim/config"
	"github.com/criguard/criguard/shim/internal/admin"
)

func TestPanicInReadingIsABadConfiguration(t *testing.T) {
	log := zap.NewNop()
	c, err := newControl(Options{Log: log, Config: func() (config.Config, error) { panic("asked for") }}, admin.NewProblems(log))
	if err != nil {
		t.Fatal(err)
	}
	c.reload()
	if c.State() != criguardv1.State_STATE_BAD_CONFIG || !strings.Contains(c.Config().GetError(), "asked for") {
		t.Errorf("got %s and %v", c.State(), c.Config())
	}
}
