//go:build e2e

package late_test

import (
	"os"
	"testing"

	"github.com/criguard/criguard/test/e2e/internal/suite"
)

func TestMain(m *testing.M) {
	os.Exit(suite.Main(m))
}
