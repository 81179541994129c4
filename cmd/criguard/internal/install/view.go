package install

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"golang.org/x/sys/unix"

	"github.com/criguard/criguard/runtime/proc"
)

// These variables of pinFile are the defaults of serve's --kubeconfig and --node-name.
const (
	KubeconfigVariable = "CRIGUARD_KUBECONFIG"
	NodeNameVariable   = "CRIGUARD_NODE_NAME"

	foundComment  = "# kubelet's credentials, to watch this node's pods and write their events. The next install rewrites these."
	chosenComment = "# Chosen with --kubeconfig or --no-kubeconfig, and kept by an install that has neither."

	// handOverPoll is short, as a call that begins before the restart has only seconds to finish.
	handOverPoll = 10 * time.Millisecond
)

// view is how criguard watches the node's pods. The zero value is not at all.
type view struct {
	kubeconfig, node string
	// chosen is true if kubeconfig comes from a flag of this install or an earlier one.
	chosen bool
}

// wantedView prefers this run's flag to an earlier run's, and that to kubelet's file.
func (m *Machine) wantedView(flag *string, t target) (view, error) {
	v := view{kubeconfig: t.kubeconfig, node: t.node}
	if recorded := m.read(pinFile); flag != nil {
		v.kubeconfig, v.chosen = *flag, true
	} else if strings.Contains(recorded, chosenComment) {
		v.kubeconfig, v.chosen = envValue(recorded, KubeconfigVariable), true
	}
	if v.kubeconfig == "" {
		v.node = ""
	}
	if strings.ContainsFunc(v.kubeconfig+v.node, unicode.IsControl) {
		return view{}, fmt.Errorf("the kubeconfig %q or the node's name %q has a control character", v.kubeconfig, v.node)
	}
	return v, nil
}

// envValue returns the last value that an environment file gives to key.
func envValue(content, key string) (value string) {
	for line := range strings.Lines(content) {
		if rest, ok := strings.CutPrefix(line, key+"="); ok {
			value = strings.Join(words(rest), " ")
		}
	}
	return value
}

// addTo returns the content of pinFile with the view in it. All other lines stay.
func (v view) addTo(content string) string {
	var b strings.Builder
	for line := range strings.Lines(content) {
		line = strings.TrimSuffix(line, "\n")
		if key, _, _ := strings.Cut(line, "="); key != KubeconfigVariable && key != NodeNameVariable && line != foundComment && line != chosenComment {
			b.WriteString(line + "\n")
		}
	}
	switch {
	case v.chosen:
		b.WriteString(chosenComment + "\n")
	case v.kubeconfig != "":
		b.WriteString(foundComment + "\n")
	default:
		return b.String()
	}
	return b.String() + v.variables()
}

func (v view) variables() string {
	return fmt.Sprintf("%s=\"%s\"\n%s=\"%s\"\n", KubeconfigVariable, envEscape(v.kubeconfig), NodeNameVariable, envEscape(v.node))
}

// runsWith reports whether the unit has started a process with the view.
func (m *Machine) runsWith(pid int, v view) bool {
	environment := strings.Split(m.read(fmt.Sprintf("/proc/%d/environ", pid)), "\x00")
	value := func(key string) string {
		if i := slices.IndexFunc(environment, func(entry string) bool { return strings.HasPrefix(entry, key+"=") }); i >= 0 {
			return environment[i][len(key)+1:]
		}
		return ""
	}
	return value(KubeconfigVariable) == v.kubeconfig && value(NodeNameVariable) == v.node
}

// planPin returns the step that writes pinFile, given what it is to say of the
// runtime, and whether the running criguard has to start again for the view.
func (m *Machine) planPin(runtime string, v view, service unit) (steps []step, stale bool) {
	if m.exists(pinFile) && !m.pinIsOurs() {
		if v.kubeconfig != envValue(m.read(pinFile), KubeconfigVariable) {
			fmt.Fprintf(m.Out, "Keeping your %s. To apply this choice of credentials, give it these lines and restart criguard:\n%s", pinFile, indent(v.variables()))
		}
		return nil, false
	}
	if runtime == "" {
		return nil, false
	}
	return m.writing(pinFile, v.addTo(runtime)), service.pid != 0 && !m.runsWith(service.pid, v)
}

// renewService gives criguard new flags. A hand-over alone would keep the old
// ones, and a restart alone would break the long calls in flight. After a
// hand-over those are with the old process, which a restart leaves to finish.
func renewService(pid int) step {
	return step{what: "restart " + serviceUnit + ", while its old process finishes the calls in flight", do: sequence(
		handOver(pid).do, systemctlAction("restart", serviceUnit),
	)}
}

// upgradeService is a hand-over, and then a restart if the unit grants a capability that the old process lacked.
func upgradeService(pid int) step {
	s := handOver(pid)
	s.do = sequence(s.do, renewCapabilities)
	return s
}

func renewCapabilities(ctx context.Context) error {
	granted, err := systemctl(ctx, "show", "--value", "--property=CapabilityBoundingSet", serviceUnit)
	if err != nil || !slices.Contains(strings.Fields(granted), "cap_sys_admin") {
		return err
	}
	u, err := showUnit(ctx, serviceUnit)
	if err != nil || proc.MayHave(u.pid, unix.CAP_SYS_ADMIN) {
		return err
	}
	return systemctlAction("restart", serviceUnit)(ctx)
}

// handOver has the criguard with that pid start the program that is now at its path.
func handOver(pid int) step {
	return step{what: "have criguard hand over to the new program", do: sequence(
		systemctlAction("kill", "--kill-who=main", "--signal=SIGUSR2", serviceUnit),
		func(ctx context.Context) error { return awaitSuccessor(ctx, pid) },
	)}
}

// handBack follows the return of the old program, which the process with that pid ran.
func handBack(old int) step {
	return step{what: "have criguard hand back to the old program", do: func(ctx context.Context) error {
		u, err := showUnit(ctx, serviceUnit)
		if err != nil || u.pid == 0 || u.pid == old {
			return err
		}
		// A process that has crashed meanwhile cannot be signalled, and systemd starts the old program.
		_ = systemctlAction("kill", "--kill-who=main", "--signal=SIGUSR2", serviceUnit)(ctx)
		return awaitSuccessor(ctx, u.pid)
	}}
}

func awaitSuccessor(ctx context.Context, old int) error {
	for {
		u, err := showUnit(ctx, serviceUnit)
		switch {
		case ctx.Err() != nil:
			return errors.New("criguard has not handed over, and goes on as it was; see 'journalctl -u criguard'")
		case err != nil || u.pid != old:
			return err
		}
		time.Sleep(handOverPoll)
	}
}
