package ranks

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// hydraProxy is the process ID of the launcher that started this node's ranks, or "" if it cannot be seen. It stands
// in for the job ID that MPICH lacks. The search goes up because a script may lie between that process and this one.
func hydraProxy() string {
	names := []string{"hydra_pmi_proxy", "pmi_proxy", "mpiexec.gforker"}
	for pid := strconv.Itoa(os.Getppid()); ; {
		status, err := os.ReadFile("/proc/" + pid + "/status")
		if err != nil {
			return ""
		}
		field := func(name string) string {
			_, rest, _ := strings.Cut("\n"+string(status), "\n"+name+":")
			value, _, _ := strings.Cut(rest, "\n")
			return strings.TrimSpace(value)
		}
		if slices.Contains(names, field("Name")) {
			return pid
		}
		pid = field("PPid")
	}
}
