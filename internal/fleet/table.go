package fleet

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/criguard/criguard/internal/render"
)

const (
	noChange = "no_change"
	absent   = "-"
)

var hangWords = map[Hang]string{NoHang: "no", HangsIfScript: "may, if a script", MayHang: "may hang"}

// WriteTable writes a table of the nodes if the chart is installed, one of the workloads, and then the totals.
func (f Fleet) WriteTable(w io.Writer) error {
	for _, rows := range [][][]string{f.nodeRows(), f.workloadRows()} {
		// The first row is the heading.
		if len(rows) == 1 {
			continue
		}
		if err := render.Table(w, append(rows, nil)); err != nil {
			return err
		}
	}
	_, err := fmt.Fprintln(w, strings.Join(f.conclusion(), "\n"))
	return err
}

// appendRows adds a row, and one more for each further problem.
func appendRows(rows [][]string, cells, problems []string) [][]string {
	if len(problems) == 0 {
		problems = []string{absent}
	}
	for _, problem := range problems {
		rows = append(rows, append(cells, problem))
		cells = make([]string, len(cells))
	}
	return rows
}

func (f Fleet) nodeRows() [][]string {
	rows := [][]string{{"NODE", "MODE", "VERSION", "PROBLEMS"}}
	for _, n := range f.Nodes {
		if n.Bypassed {
			n.Mode += ", BYPASSED"
		}
		rows = appendRows(rows, []string{"node/" + n.Name, n.Mode, cmp.Or(n.Version, absent)}, n.Problems)
	}
	return rows
}

// workloadRows joins what the specs say with what the chart has observed.
func (f Fleet) workloadRows() [][]string {
	fromSpecs, observed := map[name][]string{}, map[name]Workload{}
	for _, w := range f.Workloads {
		key := name{w.Namespace, w.Name}
		fromSpecs[key] = []string{absent, absent, absent, absent, absent}
		observed[key] = w
	}
	for _, p := range f.Probed {
		timeout := "set"
		if p.DefaultTimeout {
			timeout = "1s"
		}
		fromSpecs[name{p.Namespace, p.Name}] = []string{
			fmt.Sprint(p.Pods), hangWords[p.Hang], timeout, fmt.Sprintf("%.2f", p.ExecsPerSecond), fmt.Sprintf("%.3f", p.EstimatedCores),
		}
	}
	heading := []string{"WORKLOAD", "PODS", "IF IT STALLS", "TIMEOUT", "EXECS/S", "CORES (EST.)"}
	if f.Installed {
		heading = append(heading, "LEAKS", "FORECAST", "PROBLEMS")
	}
	rows := [][]string{heading}
	for _, key := range slices.SortedFunc(maps.Keys(fromSpecs), name.compare) {
		cells := append([]string{key.namespace + "/" + key.name}, fromSpecs[key]...)
		if !f.Installed {
			rows = append(rows, cells)
			continue
		}
		leaks, verdict, problems := observed[key].findings()
		rows = appendRows(rows, append(cells, leaks, verdict), problems)
	}
	return rows
}

func (w Workload) findings() (leaks, verdict string, problems []string) {
	leaks, verdict = absent, absent
	if len(w.Leaks) > 0 {
		leaks = count(len(w.Leaks), "pod")
		problems = []string{w.Leaks[0].Pod + ": " + w.Leaks[0].Message}
	}
	// The verdicts sort from the mildest to the worst.
	for _, f := range slices.SortedStableFunc(slices.Values(w.Forecasts), func(a, b Forecast) int { return strings.Compare(a.Verdict, b.Verdict) }) {
		verdict = strings.ReplaceAll(f.Verdict, "_", " ")
		if f.Verdict != noChange {
			problems = append(problems, fmt.Sprintf("%s probe of %s: %s %s", f.Kind, f.Container, count(f.Containers, "container"), verdict))
		}
	}
	return leaks, verdict, problems
}

// conclusion returns the totals, what is missing, and what to do next.
func (f Fleet) conclusion() []string {
	var total Probed
	var mayHang, unknown, byDefault int
	for _, p := range f.Probed {
		total.add(p)
		switch p.Hang {
		case MayHang:
			mayHang++
		case HangsIfScript:
			unknown++
		case NoHang:
		}
		if p.DefaultTimeout {
			byDefault++
		}
	}
	lines := []string{
		fmt.Sprintf("Workloads with exec probes: %d. A stalled check may hang kubelet in %d, and in %d more if it is a script. With a timeout of 1s: %d.",
			len(f.Probed), mayHang, unknown, byDefault),
		fmt.Sprintf("They start %.1f execs a second, which costs an estimated %.2f cores under runc.", total.ExecsPerSecond, total.EstimatedCores),
	}
	if len(f.Missing) > 0 {
		lines = append(lines, "This leaves out what you may not list: "+strings.Join(f.Missing, ", ")+". For pods, try --namespace.")
	}
	if !f.Installed && len(f.Probed) > 0 {
		lines = append(lines, "To see which of them do hang, install the chart. By default it changes nothing:",
			"  helm upgrade --install criguard dist/criguard-*.tgz --namespace criguard --create-namespace")
	}
	return lines
}

func count(n int, thing string) string {
	if n == 1 {
		return "1 " + thing
	}
	return fmt.Sprintf("%d %ss", n, thing)
}
