package ranks

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

const (
	srun     = "SLURM_PROCID=2,SLURM_STEP_NUM_TASKS=4,SLURM_JOB_ID=7,SLURM_STEP_NUM_NODES="
	hydra    = "PMI_RANK=1,PMI_SIZE=3,MPI_LOCALNRANKS="
	torchrun = "TORCHELASTIC_RUN_ID=a,TORCHELASTIC_USE_AGENT_STORE=True,MASTER_ADDR=::1,MASTER_PORT=1,"
)

// fromVariables reads a list such as "A=1,B=2".
func fromVariables(text string) (cfg Config, err error) {
	values := map[string]string{}
	for pair := range strings.SplitSeq(text, ",") {
		name, value, _ := strings.Cut(pair, "=")
		values[name] = value
	}
	err = cfg.FromEnvironment(func(name string) string { return values[name] }, "")
	return cfg, err
}

func TestEnvironment(t *testing.T) {
	t.Setenv("TMPDIR", t.TempDir())
	const alone, needsFolder = "0 1 *rankstore.Memory", "set $GPUMEM_RENDEZVOUS"
	folder := ",GPUMEM_RENDEZVOUS=" + os.TempDir() + "/new/folder"
	for _, c := range [][2]string{
		{"", alone},
		{"WORLD_SIZE=1", alone},
		{"RANK=0,LOCAL_RANK=0", alone},
		{"RANK=-1,LOCAL_RANK=-1", alone},
		{"SLURM_PROCID=0,SLURM_NTASKS=8", alone},
		{"SLURM_PROCID=0,SLURM_STEP_NUM_TASKS=1,PMIX_RANK=0", alone},
		{srun + "2," + torchrun + "RANK=0,WORLD_SIZE=1", alone},
		{srun + "2,PMI_RANK=0,PMI_SIZE=1,MPI_LOCALNRANKS=1", alone},

		{srun + "1", "2 4 rankstore.Folder"},
		{srun + "2", needsFolder},
		{srun + "2" + folder, "2 4 rankstore.Folder"},
		{srun + "1,WORLD_SIZE=4", "2 4 rankstore.Folder"},
		{srun + "1,WORLD_SIZE=1", "2 4 rankstore.Folder"},
		{srun + "1,RANK=0", "2 4 rankstore.Folder"},
		{srun + "1,RANK=2,WORLD_SIZE=4", "2 4 rankstore.Folder"},
		{srun + "1,PMI_RANK=2,PMI_SIZE=4", "2 4 rankstore.Folder"},
		{srun + "1,PMIX_RANK=2", "2 4 rankstore.Folder"},
		{srun + "1,OMPI_COMM_WORLD_RANK=1,OMPI_COMM_WORLD_SIZE=2,OMPI_COMM_WORLD_LOCAL_SIZE=2", "1 2 rankstore.Folder"},
		{srun + "2," + torchrun + "RANK= 5\r,WORLD_SIZE=6", "5 6 *rankstore.Torch"},

		{hydra + "3", "1 3 rankstore.Folder"},
		{hydra + "2", needsFolder},
		{hydra + "3,WORLD_SIZE=8", "1 3 rankstore.Folder"},
		{hydra + "3,SLURM_PROCID=0,SLURM_STEP_NUM_TASKS=1", "1 3 rankstore.Folder"},
		{"MV2_COMM_WORLD_RANK=1,MV2_COMM_WORLD_SIZE=2,MV2_COMM_WORLD_LOCAL_SIZE=2", "1 2 rankstore.Folder"},
		{"JSM_NAMESPACE_RANK=1,JSM_NAMESPACE_SIZE=2,PMIX_RANK=1" + folder, "1 2 rankstore.Folder"},
		{"HOROVOD_RANK=1,HOROVOD_SIZE=2,HOROVOD_LOCAL_SIZE=2", "1 2 rankstore.Folder"},
		{"FLUX_TASK_RANK=1,FLUX_JOB_SIZE=2,FLUX_JOB_NNODES=1,PMI_RANK=1,PMI_SIZE=2", "1 2 rankstore.Folder"},
		{"PALS_RANKID=1,PALS_LOCAL_SIZE=2,WORLD_SIZE=2", "1 2 rankstore.Folder"},

		{"RANK=0,WORLD_SIZE=2,TORCHELASTIC_USE_AGENT_STORE=True", "needs MASTER_ADDR"},
		{"RANK=2,WORLD_SIZE=2", "RANK=2 and WORLD_SIZE=2: there is no rank 2"},
		{"RANK=x,WORLD_SIZE=2", `RANK="x" is not a whole number`},
		{"WORLD_SIZE=2", "WORLD_SIZE=2, but RANK is not set"},
		{"WORLD_SIZE=2,SLURM_PROCID=0,SLURM_NTASKS=2", "RANK is not set"},
		{"WORLD_SIZE=2,SLURM_PROCID=0,SLURM_STEP_NUM_TASKS=1", "WORLD_SIZE=2, but RANK is not set"},
		{"WORLD_SIZE=2,PMI_RANK=0,PMI_SIZE=1", "WORLD_SIZE=2, but RANK is not set"},
		{"WORLD_SIZE=1,PMI_ID=0,MPI_LOCALNRANKS=2", "MPI_LOCALNRANKS=2 makes it a rank of a larger job"},
		{"RANK=0,WORLD_SIZE=1,PALS_RANKID=0,PALS_LOCAL_SIZE=2", "PALS_RANKID=0 makes it a rank of a larger job"},
		{"RANK=1", "set WORLD_SIZE"},
		{"LOCAL_RANK=1", "set WORLD_SIZE"},
		{"PMIX_RANK=0", "set WORLD_SIZE"},
		{"PMI_ID=0,MPI_LOCALNRANKS=2", "set WORLD_SIZE"},
		{"PALS_RANKID=0,SLURM_PROCID=0,SLURM_STEP_NUM_TASKS=1", "set WORLD_SIZE"},
		{"PMIX_RANK=1,SLURM_PROCID=0,SLURM_STEP_NUM_TASKS=1", "PMIX_RANK=1 makes it a rank of a larger job"},
		{"RANK=0,WORLD_SIZE=1,PMI_RANK=0,PMI_SIZE=2", "unset RANK and WORLD_SIZE"},
	} {
		cfg, err := fromVariables(c[0])
		got := fmt.Sprintf("%d %d %T", cfg.Rank, cfg.Size, cfg.Store)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c[1]) {
			t.Errorf("%q: got %q, want %q", c[0], got, c[1])
		}
	}
}

func TestNoLaunchersRankIsAlone(t *testing.T) {
	t.Setenv("TMPDIR", t.TempDir())
	for _, l := range launchers {
		cases := []string{l.rank + "=1"}
		if l.size != "" {
			cases = append(cases, l.size+"=2", l.rank+"=0,"+l.size+"=2")
		}
		for _, own := range cases {
			for _, inherited := range []string{"", "WORLD_SIZE=1,", "RANK=0,", "SLURM_PROCID=0,SLURM_NTASKS=1,"} {
				if cfg, err := fromVariables(inherited + own); err == nil && cfg.Size == 1 {
					t.Errorf("%s%s gives a group of one", inherited, own)
				}
			}
		}
	}
}

func TestWhichProcessesMeet(t *testing.T) {
	t.Setenv("TMPDIR", t.TempDir())
	for _, c := range []struct {
		shared, variable string
		meet             bool
	}{
		{srun + "1", "SLURM_STEP_ID", false},
		{srun + "1,PMI_RANK=2,PMI_SIZE=4", "SLURM_STEP_ID", false},
		{srun + "1,RANK=2,WORLD_SIZE=4", "SLURM_STEP_ID", false},
		{hydra + "3", "I_MPI_HYDRA_UUID", false},
		{hydra + "3", "GPUMEM_JOB", false},
		{torchrun + "RANK=0,WORLD_SIZE=2", "TORCHELASTIC_RESTART_COUNT", true},
		{srun + "4," + torchrun + "RANK=2,WORLD_SIZE=4", "SLURM_STEP_ID", true},
	} {
		first, firstErr := fromVariables(c.shared + "," + c.variable + "=0")
		second, secondErr := fromVariables(c.shared + "," + c.variable + "=1")
		if meet := first.Name == second.Name; meet != c.meet || firstErr != nil || secondErr != nil {
			t.Errorf("%s with two values of %s: meet is %v (%v, %v)", c.shared, c.variable, meet, firstErr, secondErr)
		}
	}
}
