package ranks

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem/internal/ranks/rankstore"
)

// The variables of our own.
const (
	// FolderVariable names a folder that all ranks can write.
	FolderVariable = "GPUMEM_RENDEZVOUS"
	// JobVariable tells apart jobs that use one folder at the same time, where their launcher does not.
	JobVariable = "GPUMEM_JOB"
)

// launcher is the variables by which a launcher tells a process who it is.
type launcher struct {
	rank, size string
	localSize  string // equals size if all are on one node
	nodes      string // or this is 1
	identity   []string
}

// launchers come innermost first: srun can start mpirun or torchrun, whose ranks inherit its variables.
var launchers = []launcher{
	{
		rank: "RANK", size: "WORLD_SIZE", localSize: "LOCAL_WORLD_SIZE",
		identity: []string{"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"},
	},
	{
		rank: "OMPI_COMM_WORLD_RANK", size: "OMPI_COMM_WORLD_SIZE", localSize: "OMPI_COMM_WORLD_LOCAL_SIZE",
		identity: []string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"},
	},
	// A batch script has SLURM_PROCID and SLURM_NTASKS too, but is no step.
	{
		rank: "SLURM_PROCID", size: "SLURM_STEP_NUM_TASKS", nodes: "SLURM_STEP_NUM_NODES",
		identity: []string{"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"},
	},
}

// FromEnvironment fills in the rank, the size and the store. A folder, if given, is used before any other store.
func (c *Config) FromEnvironment(getenv func(string) string, folder string) error {
	get := func(name string) string { return strings.TrimSpace(getenv(name)) }
	c.Rank, c.Size, c.Store = 0, 1, new(rankstore.Memory)
	for _, l := range launchers {
		if get(l.size) == "" {
			continue
		}
		var err error
		if c.Size, err = number(get, l.size); err != nil {
			return err
		}
		if c.Size == 1 && get(l.rank) == "" {
			return nil
		}
		if c.Rank, err = number(get, l.rank); err != nil {
			return err
		}
		if err := c.check(); err != nil {
			return fmt.Errorf("%s=%d and %s=%d: %w", l.rank, c.Rank, l.size, c.Size, err)
		}
		c.Name = l.jobName(get)
		return c.openStore(l, get, cmp.Or(folder, get(FolderVariable)))
	}
	return nil
}

func number(get func(string) string, name string) (int, error) {
	value, err := strconv.Atoi(get(name))
	if err != nil {
		return 0, fmt.Errorf("%s=%q is not a whole number; start the program with gpumem run, torchrun, mpirun or srun", name, get(name))
	}
	return value, nil
}

func (l launcher) jobName(get func(string) string) string {
	parts := []string{get(JobVariable)}
	for _, name := range l.identity {
		parts = append(parts, get(name))
	}
	sum := sha256.Sum256(encode(parts))
	return fmt.Sprintf("%x", sum[:12])
}

func (c *Config) openStore(l launcher, get func(string) string, folder string) (err error) {
	switch {
	case c.Size == 1:
	case folder != "":
		c.Store, err = rankstore.OpenFolder(folder)
	case l.rank == "RANK" && strings.EqualFold(get("TORCHELASTIC_USE_AGENT_STORE"), "true"):
		if get("MASTER_ADDR") == "" || get("MASTER_PORT") == "" {
			return fmt.Errorf("torchrun's store needs MASTER_ADDR and MASTER_PORT; set both, or name a shared folder in $%s", FolderVariable)
		}
		store := rankstore.NewTorch(net.JoinHostPort(strings.Trim(get("MASTER_ADDR"), "[]"), get("MASTER_PORT")))
		c.Store, c.Owned = store, store
	case get(l.localSize) == get(l.size) || get(l.nodes) == "1":
		c.Store, err = rankstore.OpenPrivateFolder()
	default:
		err = fmt.Errorf("the %d ranks may be on several machines and have no store; set $%s to a folder that they all share", c.Size, FolderVariable)
	}
	return err
}
