package testdev

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
)

// NCCLEnv is the variables for a child process that uses the real NCCL. They keep it on loopback and, unless
// $GPUMEM_NCCL is set, point at the copy in PyTorch's wheels if there is one.
func NCCLEnv() []string {
	return slices.Concat(wheelNCCL(), []string{"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_RAS_ENABLE=0", "NCCL_DEBUG=WARN"})
}

var wheelNCCL = sync.OnceValue(func() []string {
	if os.Getenv("GPUMEM_NCCL") != "" {
		return nil
	}
	const find = `import glob, sys; print(*[f for d in sys.path for f in glob.glob(d + "/nvidia/nccl/lib/libnccl.so.2")][:1])`
	found, _ := exec.CommandContext(context.Background(), "python3", "-c", find).Output()
	if path := strings.TrimSpace(string(found)); path != "" {
		return []string{"GPUMEM_NCCL=" + path}
	}
	return nil
})
