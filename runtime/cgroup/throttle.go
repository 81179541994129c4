package cgroup

import (
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
)

// Quotas are groups of the hierarchy that has the cpu controller.
type Quotas []Group

// Quotas returns the groups from that of one of a container's processes up to
// the pod's. crun puts a container one level below the group that has its name.
func (m Mounts) Quotas(id string, of []procfs.Cgroup) Quotas {
	for _, controller := range []string{"cpu", ""} {
		for _, cg := range of {
			container, ok := cutAfter(cg.Path, id)
			if !ok || !hasController(cg, controller) {
				continue
			}
			var groups Quotas
			for p := cg.Path; len(p) >= len(path.Dir(container)) && p != path.Dir(p); p = path.Dir(p) {
				if group, ok := m.folder(controller, p); ok {
					groups = append(groups, group)
				}
			}
			return groups
		}
	}
	return nil
}

// Throttled returns for how long the groups have been held back so far, summed
// over CPUs, or nil if none of them tells.
func (q Quotas) Throttled() *time.Duration {
	var total *time.Duration
	for _, group := range q {
		// A group that is gone, or has no cpu controller, adds nothing.
		data, _ := os.ReadFile(filepath.Join(string(group), "cpu.stat"))
		if d, ok := parseThrottled(string(data)); ok && total == nil {
			total = &d
		} else if ok {
			*total += d
		}
	}
	return total
}

func parseThrottled(stat string) (time.Duration, bool) {
	for line := range strings.Lines(stat) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		n, err := strconv.ParseInt(value, 10, 64)
		switch {
		case err != nil:
		case key == "throttled_time": // cgroup v1
			return time.Duration(n), true
		case key == "throttled_usec":
			return time.Duration(n) * time.Microsecond, true
		}
	}
	return 0, false
}
