package nccl

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"sync"
)

// NCCL refuses two ranks on one GPU, unless their host IDs differ. They then talk over sockets.

const hostVariable = "NCCL_HOSTID"

// rankInfo is what each rank tells the others before a communicator is made.
type rankInfo struct {
	GPU, Process, HostID string
	Started              bool // so its environment can no longer change
	Version              string
	Checked              bool
	ReachesPeerBuffers   bool
	ComputeMajor         int
}

// needHostIDs finds the ranks that need a host ID of their own. All ranks get the same answer.
func needHostIDs(infos []rankInfo) (need map[int]bool, shared bool, err error) {
	need = map[int]bool{}
	byGPU := map[string][]int{}
	for rank, c := range infos {
		for _, other := range byGPU[c.GPU] {
			shared = true
			switch o := infos[other]; {
			case o.Process == c.Process:
				return nil, true, fmt.Errorf("%w: ranks %d and %d are goroutines on one GPU, which NCCL refuses; make them processes, with gpumem run",
					errors.ErrUnsupported, other, rank)
			case o.HostID != c.HostID:
			case o.Started || c.Started:
				return nil, true, fmt.Errorf("%w: ranks %d and %d share a GPU, and NCCL started before that was known; make this communicator first, or give each rank its own $%s",
					errors.ErrUnsupported, other, rank, hostVariable)
			default:
				need[other], need[rank] = true, true
			}
		}
		byGPU[c.GPU] = append(byGPU[c.GPU], rank)
	}
	return need, shared, nil
}

var ownHostID = sync.OnceValue(func() string { return "gpumem-" + rand.Text() })

// setSharedGPUEnv sets the environment for ranks that share a GPU. It keeps any network settings that the user made.
func setSharedGPUEnv(ownHost, oneNode bool) (err error) {
	if ownHost {
		err = os.Setenv(hostVariable, ownHostID())
	}
	for name, value := range map[string]string{"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"} {
		if oneNode && os.Getenv(name) == "" {
			err = cmp.Or(err, os.Setenv(name, value))
		}
	}
	return err
}
