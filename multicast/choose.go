package multicast

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/ranks"
)

// crew is who runs the kernels: the first rank on each GPU. Ranks that share one share its bandwidth too, and a
// switch between two processes' kernels costs more than most collectives.
type crew struct {
	workerOf []int // by rank
	size     int
	place    int // this rank's among the workers, or -1
}

func newCrew(gpus []string, own int) crew {
	c := crew{place: -1}
	for rank, gpu := range gpus {
		worker := slices.Index(gpus, gpu)
		c.workerOf = append(c.workerOf, worker)
		if worker == rank {
			if rank == own {
				c.place = c.size
			}
			c.size++
		}
	}
	return c
}

// survey learns where the other ranks run.
func (b *builder) survey() error {
	type site struct {
		GPU      string
		PageSize int
	}
	info := b.dev.Info()
	own := site{info.UUID, info.PageSize}
	if info.CPUStreams {
		own.GPU = fmt.Sprint("the CPUs of rank ", b.rank)
	}
	sites, err := ranks.Gather(b.ctx, b.g, "multicast: load the kernels", own, b.prepare())
	if err != nil {
		return during("load the kernels", err)
	}
	var gpus []string
	b.siblings = make([]bool, b.ranks)
	for rank, s := range sites {
		gpus, b.unit = append(gpus, s.GPU), max(b.unit, s.PageSize)
		b.siblings[rank] = !info.CPUStreams && b.g.OneNode() && b.g.Process(rank) == b.g.Process(b.rank)
	}
	b.crew = newCrew(gpus, b.rank)
	for rank, worker := range b.crew.workerOf {
		// They would need the board to take turns in the GPU's queues.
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

// choosePath decides whether to try the switch, which has a say in the size of the blocks.
func (b *builder) choosePath() error {
	if b.path == Peer {
		b.info.Path, b.info.Reason = Peer, "the peer path was asked for"
		return nil
	}
	unit, err := b.switchUnit()
	units, err := ranks.Gather(b.ctx, b.g, "multicast: look for a switch", unit, err)
	if err != nil {
		return b.fallBack(during("look for a switch", err))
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
	case b.crew.size < b.ranks:
		return 0, driver.Unsupported("a switch needs a GPU for each rank, and some share one")
	}
	if err := ops.LoadBuiltin(b.dev, kernels.Switch.All()...); err != nil {
		return 0, fmt.Errorf("%w; it needs a driver for CUDA 12.2 or newer", err)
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
