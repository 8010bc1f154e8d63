package ranks

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
)

// environment reads a variable. It gives "" for one that is not set.
type environment func(name string) string

// launcher is the variables by which a launcher tells a process who it is.
type launcher struct {
	rank      string
	size      string // "" if the launcher tells none
	localSize string // equals size if all are on one node
	nodes     string // or this is 1
	// mark, if not "", is set only by the launcher itself. Without it, rank and size may be another launcher's, or a
	// script's copies of those.
	mark     string
	identity []string // the same for all ranks of a job, also after some have restarted
}

// The variables that PyTorch's launchers set, and that anyone else can.
const (
	rankVariable = "RANK"
	sizeVariable = "WORLD_SIZE"
)

const (
	hydraLocalSize = "MPI_LOCALNRANKS"
	slurmRank      = "SLURM_PROCID"
)

// Hydra is the mpirun of MPICH, Intel MPI and MVAPICH. Only Intel's gives a job an ID.
var hydraIdentity = []string{"I_MPI_HYDRA_UUID", "PMI_JOBID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"}

// launchers come innermost first: srun can start mpirun or torchrun, whose ranks inherit its variables.
var launchers = []launcher{
	// TORCHELASTIC_RESTART_COUNT is no part of the identity, because only the agent whose rank failed raises it.
	{
		rank: rankVariable, size: sizeVariable, localSize: "LOCAL_WORLD_SIZE", mark: "TORCHELASTIC_RUN_ID",
		identity: []string{"TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"},
	},
	{
		rank: "OMPI_COMM_WORLD_RANK", size: "OMPI_COMM_WORLD_SIZE", localSize: "OMPI_COMM_WORLD_LOCAL_SIZE", mark: "OMPI_COMM_WORLD_SIZE",
		identity: []string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"},
	},
	{rank: "HOROVOD_RANK", size: "HOROVOD_SIZE", localSize: "HOROVOD_LOCAL_SIZE", identity: []string{"HOROVOD_GLOO_RENDEZVOUS_PORT"}},
	{rank: "PMI_RANK", size: "PMI_SIZE", localSize: hydraLocalSize, mark: hydraLocalSize, identity: hydraIdentity},
	{rank: "PMI_ID", localSize: hydraLocalSize, mark: hydraLocalSize, identity: hydraIdentity}, // mpirun -pmi-port
	{rank: "MV2_COMM_WORLD_RANK", size: "MV2_COMM_WORLD_SIZE", localSize: "MV2_COMM_WORLD_LOCAL_SIZE", identity: []string{"MPIRUN_ID"}},
	{rank: "JSM_NAMESPACE_RANK", size: "JSM_NAMESPACE_SIZE", localSize: "JSM_NAMESPACE_LOCAL_SIZE", identity: []string{"LSB_JOBID", "PMIX_NAMESPACE"}},
	{rank: "FLUX_TASK_RANK", size: "FLUX_JOB_SIZE", nodes: "FLUX_JOB_NNODES", identity: []string{"FLUX_JOB_ID"}},
	{rank: "PALS_RANKID", localSize: "PALS_LOCAL_SIZE", identity: []string{"PALS_APID"}},
	// A batch script has SLURM_PROCID and SLURM_NTASKS too, but is no step.
	{
		rank: slurmRank, size: "SLURM_STEP_NUM_TASKS", nodes: "SLURM_STEP_NUM_NODES",
		identity: []string{"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"},
	},
	{rank: "ALPS_APP_PE", identity: []string{"ALPS_APP_ID"}},
	{rank: "PMIX_RANK", identity: []string{"PMIX_NAMESPACE"}},
}

// launchers finds the one that started this process, and after it the others that describe the same job. It finds
// none only for a process that is alone.
func (get environment) launchers() ([]launcher, error) {
	for i, l := range launchers {
		l.size = cmp.Or(l.size, sizeVariable)
		switch {
		case get(l.rank) == "":
			continue
		case launchers[i].size == "" && get(l.size) == "1" && get.several(l.localSize):
			return nil, fmt.Errorf("%s=1 makes this process a group of one, but %s=%s makes it a rank of a larger job; set %s to the number of ranks",
				l.size, l.localSize, get(l.localSize), l.size)
		case get(l.size) == "1" && get.several(sizeVariable):
			return nil, get.errNoRank(rankVariable, sizeVariable) // A script may start each rank with an srun of its own.
		case get(l.size) != "":
			return get.withOuter(l, launchers[i+1:])
		case launchers[i].size == "":
			return nil, get.errNoSize(l.rank, l.size)
		}
	}
	return nil, get.checkAlone()
}

func (get environment) withOuter(inner launcher, outer []launcher) ([]launcher, error) {
	found := []launcher{inner}
	marked := get(inner.mark) != ""
	for _, l := range outer {
		hasPeers := get(l.rank) != "0" || get.several(l.size) || get.several(l.localSize)
		switch {
		case get(l.rank) == "":
		case get(inner.size) == "1" && hasPeers && (!marked || get.startedInside(l, inner)):
			return nil, fmt.Errorf("%s=1 makes this process a group of one, but %s=%s makes it a rank of a larger job; "+
				"unset %s and %s to join that job, or start the program with gpumem run -n 1 to stay alone",
				inner.size, l.rank, get(l.rank), inner.rank, inner.size)
		case !marked && get(cmp.Or(l.size, sizeVariable)) == get(inner.size):
			found = append(found, l)
		}
	}
	return found, nil
}

// checkAlone refuses a process that has half of a launcher's variables, since it is likely to have peers.
func (get environment) checkAlone() error {
	// Shells and batch scripts that run one process often have these at 0, or at -1 for "not distributed".
	harmless := []string{rankVariable, "LOCAL_RANK", slurmRank}
	for _, l := range slices.Concat(launchers, []launcher{{rank: "LOCAL_RANK", size: sizeVariable}}) {
		switch rank := get(l.rank); {
		case get.several(l.size):
			return get.errNoRank(l.rank, l.size)
		case rank != "" && (rank != "0" && rank != "-1" || !slices.Contains(harmless, l.rank)):
			return get.errNoSize(l.rank, l.size)
		}
	}
	return nil
}

// several reports whether a count is set to anything but 1.
func (get environment) several(count string) bool { return cmp.Or(get(count), "1") != "1" }

const useALauncher = "start the program with gpumem run, torchrun, mpirun or srun"

func (get environment) errNoRank(rank, size string) error {
	return fmt.Errorf("%s=%s, but %s is not set; set it, or %s", size, get(size), rank, useALauncher)
}

func (get environment) errNoSize(rank, size string) error {
	return fmt.Errorf("%s=%s makes this process a rank of a job, but nothing says how many ranks there are; set %s to that number, or %s",
		rank, get(rank), size, useALauncher)
}

func (get environment) number(name string) (int, error) {
	value, err := strconv.Atoi(get(name))
	if err != nil {
		return 0, fmt.Errorf("%s=%q is not a whole number; %s", name, get(name), useALauncher)
	}
	return value, nil
}

// oneNode asks the first of a job's launchers that tells.
func (get environment) oneNode(found []launcher) bool {
	for _, l := range found {
		if local := get(l.localSize); local != "" {
			return local == get(found[0].size)
		} else if nodes := get(l.nodes); nodes != "" {
			return nodes == "1"
		}
	}
	return false
}
