package multicast

import (
	"sync"

	"github.com/gpumem/gpumem/internal/kernels"
)

// lease is some multiprocessors of a GPU that ranks share. Any memory's collective may run beside any other's, and a block
// that spins keeps its multiprocessor, so all their blocks together must fit.
type lease struct {
	gpu    string
	blocks int
	users  int // under leased.mu
}

// leased belongs to the process, like the GPU's context.
var leased struct {
	mu     sync.Mutex
	blocks map[string]int // by GPU
}

// newLease takes half of what is left, so that later memory and other kernels have room.
func newLease(gpu string, multiprocessors, sharers int) *lease {
	leased.mu.Lock()
	defer leased.mu.Unlock()
	if leased.blocks == nil {
		leased.blocks = map[string]int{}
	}
	blocks := sharers * min(kernels.MostBlocks, (multiprocessors-leased.blocks[gpu])/2/sharers)
	leased.blocks[gpu] += blocks
	return &lease{gpu: gpu, blocks: blocks, users: 1}
}

func (l *lease) share() *lease {
	leased.mu.Lock()
	defer leased.mu.Unlock()
	l.users++
	return l
}

func (r *region) dropLease() {
	leased.mu.Lock()
	defer leased.mu.Unlock()
	if l := r.lease; l != nil {
		if l.users--; l.users == 0 {
			leased.blocks[l.gpu] -= l.blocks
		}
	}
	r.lease = nil
}
