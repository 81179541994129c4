package doctor

import (
	"context"
	"fmt"
	"slices"

	criguardv1 "github.com/criguard/criguard/proto/criguard/v1"
)

const fixProbes = "Fix the probe's command, or add the program to the image. kubelet does not count such a run as a failure, unless criguard enforces failAfterErrors."

// checkProbes needs the daemon, as only the runtime's reply tells that a program is missing.
func (e *exam) checkProbes(ctx context.Context) []Finding {
	if why := whyUnseen(e.daemon()); why != "" {
		return skipped("probes are not seen, as " + why)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	probes, err := e.Probes(ctx)
	if err != nil {
		return skipped("criguard does not list the probes: " + err.Error())
	}
	// criguard keeps the probes of a container that has ended, until the runtime removes it.
	if w, err := e.workloads(); err == nil {
		probes = slices.DeleteFunc(probes, func(p *criguardv1.Probe) bool { return !w.running[p.GetContainer().GetId()] })
	}
	return judgeProbes(probes)
}

func judgeProbes(probes []*criguardv1.Probe) []Finding {
	if len(probes) == 0 {
		return skipped("criguard has seen no probe of a running container")
	}
	missing := byPod{}
	for _, p := range probes {
		pod := p.GetPod().GetNamespace() + "/" + p.GetPod().GetName()
		message := fmt.Sprintf("a probe cannot run, as container %s has no program %q", p.GetContainer().GetName(), p.GetProgram())
		// Probes of several kinds may share a command.
		if p.GetProgramMissing() && !slices.Contains(missing[pod], message) {
			missing[pod] = append(missing[pod], message)
		}
	}
	return orOK(missing.findings(Warning, fixProbes), "no program is missing for the "+count(len(probes), "probe", "probes")+" that criguard has seen")
}
