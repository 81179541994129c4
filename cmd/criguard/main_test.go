package main

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func TestTheManualHasEachCommandAndFlag(t *testing.T) {
	text, err := os.ReadFile("../../docs/commands.md")
	if err != nil {
		t.Fatal(err)
	}
	page := string(text)
	var check func(*cobra.Command)
	check = func(cmd *cobra.Command) {
		for _, sub := range cmd.Commands() {
			check(sub)
		}
		if cmd.Hidden || cmd.HasSubCommands() {
			return
		}
		// A command has a row, and serve a table.
		name := strings.TrimPrefix(cmd.CommandPath(), "criguard ")
		_, entry, found := strings.Cut(page, "\n| `"+name+"` |")
		if entry, _, _ = strings.Cut(entry, "\n"); name == "serve" {
			_, entry, found = strings.Cut(page, "## criguard serve")
		}
		var documented, flags []string
		for _, match := range regexp.MustCompile("`--([a-z-]+)`").FindAllStringSubmatch(entry, -1) {
			documented = append(documented, match[1])
		}
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			if !f.Hidden && f.Name != "state-dir" && f.Name != "output" {
				flags = append(flags, f.Name)
			}
		})
		if slices.Sort(documented); !found || !slices.Equal(documented, flags) {
			t.Errorf("%s has the flags %q, and in the manual %q", name, flags, documented)
		}
	}
	check(newRoot())
}
