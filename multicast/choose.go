package multicast

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ranks"
)

// workerSet is the ranks that run the kernels: the first on each GPU. Ranks that share a GPU share its bandwidth too,
// and a context switch between two processes' kernels costs more than most collectives.
type workerSet struct {
	workerOf []int // by rank
	size     int
	index    int // this rank's position among the workers, or -1
}

func newWorkerSet(gpus []string, own int) workerSet {
	c := workerSet{index: -1}
	for rank, gpu := range gpus {
		worker := slices.Index(gpus, gpu)
		c.workerOf = append(c.workerOf, worker)
		if worker == rank {
			if rank == own {
				c.index = c.size
			}
			c.size++
		}
	}
	return c
}

// sharers lists the ranks on a rank's GPU.
func (c workerSet) sharers(of int) (list []int) {
	for rank, worker := range c.workerOf {
		if worker == c.workerOf[of] {
			list = append(list, rank)
		}
	}
	return list
}

// regionIDs numbers the regions for which this process is rank 0.
var regionIDs atomic.Uint32

// gatherTopology loads the kernels, and learns each rank's GPU, process and page size.
func (b *builder) gatherTopology() error {
	type site struct {
		GPU      string
		PageSize int
		ID       uint32
	}
	info := b.dev.Info()
	own := site{info.UUID, info.PageSize, regionIDs.Add(1)}
	if info.CPUStreams {
		own.GPU = fmt.Sprint("the CPUs of rank ", b.rank)
	}
	sites, err := ranks.Gather(b.ctx, b.g, "multicast: load the kernels", own, b.loadKernels())
	if err != nil {
		return wrapStep("load the kernels", err)
	}
	var gpus []string
	b.id, b.inProcess = sites[0].ID, make([]bool, b.ranks)
	processes := map[string]bool{}
	for rank, s := range sites {
		gpus, b.unit = append(gpus, s.GPU), max(b.unit, s.PageSize)
		b.inProcess[rank] = !info.CPUStreams && b.g.OneNode() && b.g.Process(rank) == b.g.Process(b.rank)
		processes[b.g.Process(rank)] = true
	}
	b.workers, b.processHasRanks = newWorkerSet(gpus, b.rank), !info.CPUStreams && b.g.OneNode() && len(processes) < b.ranks
	for rank, worker := range b.workers.workerOf {
		b.processesShareGPU = b.processesShareGPU || b.g.Process(worker) != b.g.Process(rank)
		// Such ranks order their queueing through sharedState, which a group that spans nodes lacks.
		if !b.g.OneNode() && worker != rank && b.g.Process(worker) == b.g.Process(rank) {
			return fmt.Errorf("%w: ranks %d and %d share a process and a GPU in a group that spans nodes; give each a GPU",
				errors.ErrUnsupported, worker, rank)
		}
	}
	return nil
}

func (b *builder) chooseHandles() error {
	var noDescriptors error
	if b.handles != Fabric {
		lack := b.driver().Supports(driver.FeatureSharing)
		if !b.g.OneNode() {
			lack = driver.Unsupported("the ranks are on several nodes")
		}
		b.info.Handles, noDescriptors = Descriptors, b.agree("use descriptors", lack)
		if b.handles == Descriptors || !errors.Is(noDescriptors, errors.ErrUnsupported) {
			return noDescriptors
		}
	}
	b.info.Handles = Fabric
	err := b.agree("use fabric handles", b.driver().Supports(driver.FeatureFabric))
	if err != nil && noDescriptors != nil {
		return fmt.Errorf("%w; %w", noDescriptors, err)
	}
	return err
}

// choosePath decides whether to try the NVSwitch. It runs before the blocks are made, since the multicast granularity
// affects their size.
func (b *builder) choosePath() error {
	if b.path == Peer {
		b.info.Path, b.info.Reason = Peer, "the peer path was asked for"
		return nil
	}
	unit, err := b.switchUnit()
	units, err := ranks.Gather(b.ctx, b.g, "multicast: look for a switch", unit, err)
	if err != nil {
		return b.fallBack(wrapStep("look for a switch", err))
	}
	b.info.Path, b.unit = Switch, bytesize.RoundUp(slices.Max(units), b.unit)
	return nil
}

func (b *builder) switchUnit() (int, error) {
	if err := b.driver().Supports(driver.FeatureMulticast); err != nil {
		return 0, err
	}
	switch {
	case b.ranks == 1:
		return 0, driver.Unsupported("a switch joins two or more ranks")
	case b.workers.size < b.ranks:
		return 0, driver.Unsupported("a switch needs a GPU for each rank, and some share one")
	case b.kernels != kernels.Hopper():
		return 0, driver.Unsupported("a switch needs compute capability 9.0, and a driver for CUDA 12.2 or newer")
	}
	return b.extensions().MulticastGranularity(b.team(bytesize.RoundUp(b.size, b.unit)))
}

// fallBack takes the peer path after an error that all ranks have, unless the switch was asked for.
func (b *builder) fallBack(cause error) error {
	step, agreed := errors.AsType[*ranks.StepError](cause)
	if b.path == Switch || !agreed || errors.Is(cause, ranks.ErrFailed) {
		return cause
	}
	b.info.Path, b.info.Reason = Peer, fmt.Sprintf("rank %d: %v", step.Rank, step.Err)
	return nil
}
