package ranks

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// ancestor is a process ID. What /proc does not show about it, as on other systems, reads as "".
type ancestor string

// ancestors is this process, its parent and so on. A script may lie between a launcher and its rank.
func ancestors() (all []ancestor) {
	for p := ancestor(strconv.Itoa(os.Getpid())); p != "" && p != "0"; p = ancestor(p.status("PPid")) {
		all = append(all, p)
	}
	return all
}

func (p ancestor) status(name string) string { return p.field("status", "\n", name+":") }
func (p ancestor) getenv(name string) string { return p.field("environ", "\x00", name+"=") }

func (p ancestor) field(file, separator, prefix string) string {
	text, _ := os.ReadFile("/proc/" + string(p) + "/" + file)
	_, rest, _ := strings.Cut(separator+string(text), separator+prefix)
	value, _, _ := strings.Cut(rest, separator)
	return strings.TrimSpace(value)
}

// hydraProxy is the process that started this node's ranks, or "". It stands in for the job ID that MPICH lacks.
func hydraProxy() string {
	for _, p := range ancestors() {
		if slices.Contains([]string{"hydra_pmi_proxy", "pmi_proxy", "mpiexec.gforker"}, p.status("Name")) {
			return string(p)
		}
	}
	return ""
}

// startedInside reports whether l is known to have been started by a rank of marked, against the usual order.
func (get environment) startedInside(l, marked launcher) bool {
	return slices.ContainsFunc(ancestors(), func(p ancestor) bool {
		// The parent of srun's task is a daemon, which has neither launcher's variables.
		isTask := l.rank == slurmRank && string(p) == get("SLURM_TASK_PID")
		beforeL := p.getenv(l.rank) != get(l.rank) || p.getenv(l.size) != get(l.size)
		return p.getenv(marked.mark) == get(marked.mark) && (isTask || beforeL)
	})
}
