package nccl

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
)

// NCCL refuses two ranks on one GPU, unless their host IDs differ. They then talk over sockets. It knows a
// GPU by its PCI address, so the MIG slices of one count as the same.

const hostVariable = "NCCL_HOSTID"

// rankInfo is what each rank tells the others before a communicator is made.
type rankInfo struct {
	GPU, Process, HostID string
	Bus                  string // from busOf
	Started              bool   // so its environment can no longer change
	Version              string
	Checked              bool
	ReachesPeerBuffers   bool
	ComputeMajor         int
}

// busOf is a GPU's PCI address, with what NCCL knows its machine by. It is empty if the address is unknown.
func busOf(info driver.Info) string {
	if info.Bus == "" {
		return ""
	}
	host, _ := os.Hostname()
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return fmt.Sprintf("%s %s %s", info.Bus, host, boot)
}

// needHostIDs finds the ranks that need a host ID of their own. All ranks get the same answer.
func needHostIDs(infos []rankInfo) (need map[int]bool, shared bool, err error) {
	need = map[int]bool{}
	byGPU := map[string][]int{}
	for rank, c := range infos {
		names := []string{c.GPU, cmp.Or(c.Bus, c.GPU)}
		for _, other := range slices.Concat(byGPU[names[0]], byGPU[names[1]]) {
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
		for _, name := range slices.Compact(names) {
			byGPU[name] = append(byGPU[name], rank)
		}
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
