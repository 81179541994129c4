package render

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
)

// State words a state for people.
func State(s criguardv1.State) string {
	switch s {
	case criguardv1.State_STATE_BYPASSED:
		return "BYPASSED: calls are only forwarded, until 'criguard bypass off'"
	case criguardv1.State_STATE_BAD_CONFIG:
		return "BAD CONFIGURATION: calls are only forwarded, until the file is fixed and reloaded"
	default:
		return word(s, "STATE")
	}
}

// Status writes the reply of GetStatus.
func Status(w io.Writer, s *criguardv1.GetStatusResponse) error {
	t := newTable(w)
	t.row("State:", State(s.GetState()))
	t.row("Version:", s.GetVersion())
	t.row("Started:", timestamp(s.GetStarted()))
	t.row("Socket:", s.GetListen())
	t.row("Runtime:", runtime(s.GetRuntime()))

	switch c := s.GetConfig(); {
	case c.GetPath() == "":
		t.row("Configuration:", "no file")
	case c.GetLoaded() == nil:
		t.row("Configuration:", c.GetPath()+", REFUSED")
	case c.GetError() != "":
		t.row("Configuration:", c.GetPath()+", REFUSED; the settings of "+timestamp(c.GetLoaded())+" stay in force")
	default:
		t.row("Configuration:", c.GetPath()+", loaded "+timestamp(c.GetLoaded()))
	}
	for line := range strings.Lines(s.GetConfig().GetError()) {
		t.row("", strings.TrimSpace(line))
	}
	if c := s.GetConfig(); c.GetLoaded() != nil {
		t.row("Default mode:", word(c.GetMode(), "MODE"))
		t.row("Rules:", fmt.Sprint(c.GetRules()))
	}
	t.row("Execs in flight:", fmt.Sprint(s.GetExecsInFlight()))
	t.row("Timeouts:", fmt.Sprintf("%d enforced, %d in audit", s.GetTimeouts(), s.GetAuditedTimeouts()))
	for _, reason := range slices.Sorted(maps.Keys(s.GetUnguardedExecs())) {
		t.row("Unguarded execs:", fmt.Sprintf("%d were only forwarded, for the reason %s", s.GetUnguardedExecs()[reason], reason))
	}
	if s.GetKubeletDiscardsTimeouts() {
		t.row("TIMEOUTS ARE DISCARDED:", discarded)
	}
	kills(t, s.GetKills())
	t.row("Resident runner:", residentRunner(s.GetResidentRunner()))
	for _, e := range s.GetDelayed() {
		t.row("Back-pressure:", fmt.Sprintf("probe %s of %s, delayed for %s so far: %s", commandLine(e.GetName(), e.GetCommand()),
			place(e.GetPod(), e.GetContainer()), duration(e.GetElapsed()), delayCause(e.GetDelayedBy())))
	}
	for _, e := range s.GetLongHooks() {
		t.row("HOOK STILL RUNS:", fmt.Sprintf("%s of %s, for %s; kubelet cannot delete a pod in its postStart hook: enforce a hookTimeout",
			commandLine(e.GetName(), e.GetCommand()), place(e.GetPod(), e.GetContainer()), duration(e.GetElapsed())))
	}
	for _, id := range s.GetHungStatuses() {
		t.row("STATUS CALL HANGS:", fmt.Sprintf("for container or pod %.13s; such calls fail at once, so that other pods go on", id))
	}
	stuckShims(t, s.GetStuckShims())
	stops(t, s.GetStops())
	t.row("Stats calls:", stats(s.GetStats()))
	t.row("Kubelet:", kubelet(s.GetKubelet()))
	t.row("Pod watch:", podView(s.GetPodView()))
	eviction(t, s.GetEviction())
	t.row("Health lease:", lease(s.GetLease()))
	t.row("Short circuit:", circuit(s.GetShortCircuit()))
	for _, problem := range s.GetProblems() {
		t.row("Problem:", problem)
	}
	return t.Flush()
}

func residentRunner(r *criguardv1.ResidentRunner) string {
	switch {
	case r == nil:
		return "not in use"
	case r.GetNotInUse() != "":
		return "not in use: " + r.GetNotInUse()
	default:
		return fmt.Sprintf("in %d containers; it ran %d of %d probes", r.GetRunners(), r.GetRan(), r.GetAsked())
	}
}

func podView(v *criguardv1.PodView) string {
	switch {
	case v == nil:
		return "none; see --kubeconfig"
	case !v.GetWatching():
		return fmt.Sprintf("NOT WATCHING with %s; %d pods as last seen", v.GetKubeconfig(), v.GetPods())
	default:
		return fmt.Sprintf("%d on the node %s, with %s", v.GetPods(), v.GetNode(), v.GetKubeconfig())
	}
}

func kills(t table, k *criguardv1.Kills) {
	inUse := map[bool]string{true: "in use", false: "not in use"}
	t.row("Clean kills (ptrace):", inUse[k.GetClean()])
	t.row("Kills of daemons:", inUse[k.GetDaemons()])
	var zombies []string
	for _, cause := range slices.Sorted(maps.Keys(k.GetZombies())) {
		zombies = append(zombies, fmt.Sprintf("%d %s", k.GetZombies()[cause], cause))
	}
	t.row("Left for PID 1 to reap:", strings.Join(zombies, ", "))
	for _, s := range k.GetSurvivors() {
		p := s.GetProcess()
		t.row("Cannot be killed:", fmt.Sprintf("%s[%d] of %s, in state %s since %s, waiting on %s", p.GetProgram(), p.GetPid(),
			place(s.GetPod(), s.GetContainer()), p.GetState(), timestamp(s.GetSince()), waitingOn(p)))
	}
}

func stats(s *criguardv1.Stats) string {
	if s.GetBudget() == nil {
		return "only forwarded"
	}
	described := fmt.Sprintf("%d answered by the runtime, %d from cgroups (budget %s)", s.GetAnsweredByRuntime(), s.GetAnsweredByCgroups(), duration(s.GetBudget()))
	if s.GetStalled() {
		return described + "; THE RUNTIME GIVES NONE for the node"
	}
	return described
}

func runtime(r *criguardv1.Runtime) string {
	if r.GetName() == "" {
		return "NOT FOUND YET"
	}
	described := fmt.Sprintf("%s %s at %s", r.GetName(), r.GetVersion(), r.GetSocket())
	if !r.GetConnected() {
		return described + ", AWAY"
	}
	return described
}

// Settings writes the reply of ExplainConfig.
func Settings(w io.Writer, e *criguardv1.ExplainConfigResponse) error {
	t := newTable(w)
	t.row(fmt.Sprintf("%s (%s)", place(e.GetPod(), e.GetContainer()), shortID(e.GetContainer())))
	if e.GetState() != criguardv1.State_STATE_ACTIVE {
		t.row("None of these is in force. " + State(e.GetState()))
	}
	t.row("KEY", "VALUE", "FROM")
	for _, s := range e.GetSettings() {
		t.row(s.GetKey(), s.GetValue(), s.GetOrigin())
	}
	return t.Flush()
}
