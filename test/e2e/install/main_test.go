//go:build e2e

package install_test

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/criguard/criguard/test/e2e/internal/suite"
	"github.com/criguard/criguard/test/node"
)

func TestMain(m *testing.M) {
	status, err := node.Main(node.Options{WholeGuest: true}, func(n *node.Node) int {
		suite.Node = n
		fmt.Println("node:", n.Version)
		return m.Run()
	})
	if errors.Is(err, node.ErrNotGuest) {
		// With no node, each test skips itself.
		status = m.Run()
	} else if err != nil {
		fmt.Println(err)
	}
	os.Exit(status)
}
