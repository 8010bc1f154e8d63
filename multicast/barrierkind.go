package multicast

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ranks"
)

const (
	// mostSharers is how many ranks of one GPU may spin at once. A GPU runs 16 to 128 kernels side by side.
	mostSharers = 16
	// One-shot saves a store and its fence, but every rank reads every block. It wins until a rank reads about this much.
	oneShotBytes = 1 << 20
)

// chooseBarrier takes flags if every rank can have blocks of threads that run beside the others'.
func (b *builder) chooseBarrier() error {
	type offer struct {
		Blocks int
		WhyNot string
	}
	var own offer
	own.Blocks, own.WhyNot = b.offerBlocks()
	var invalid error
	if b.deviceFault && b.words.Refusal != nil {
		invalid = fmt.Errorf("%w: a device fault needs a GPU that can reach shared host memory: %w", errors.ErrUnsupported, b.words.Refusal)
	}
	offers, err := ranks.Gather(b.ctx, b.g, "multicast: choose a barrier", own, invalid)
	if err != nil {
		return wrapStep("choose a barrier", err)
	}
	least := slices.MinFunc(offers, func(x, y offer) int { return x.Blocks - y.Blocks })
	if least.Blocks == 0 {
		b.dropLease()
		if b.barrier == Flags {
			return fmt.Errorf("%w: flags cannot work, since %s", errors.ErrUnsupported, least.WhyNot)
		}
		b.info.Barrier, b.info.BarrierReason = StreamOps, least.WhyNot
		b.prepareConstants()
		return nil
	}
	b.mostBlocks, b.barriers.byKernel = least.Blocks, true
	atOnce := b.mostBlocks * kernels.BlockBytes
	b.info.Barrier, b.info.OneShotLimit, b.info.OneLaunchLimit = Flags, min(oneShotBytes/b.ranks, atOnce), math.MaxInt
	if b.workers.size < b.ranks { // So few blocks would leave most of the shared GPU's bandwidth unused.
		b.info.OneLaunchLimit = b.ranks * atOnce
	}
	return nil
}

// offerBlocks is the largest grid that each rank of this GPU may have spinning, or 0 and why.
func (b *builder) offerBlocks() (blocks int, whyNot string) {
	info, sharers := b.dev.Info(), b.workers.sharers(b.rank)
	switch {
	case b.barrier == StreamOps:
		return 0, "stream memory operations were asked for"
	case b.words.Refusal != nil:
		return 0, "a kernel could not see the word that ends its wait after a failure"
	case b.barrier != Flags && info.CPUStreams:
		return 0, "the host device's waits should sleep"
	case b.barrier != Flags && b.processesShareGPU:
		return 0, "processes that share a GPU take turns on it"
	case len(sharers) > mostSharers:
		return 0, fmt.Sprintf("%d ranks share a GPU, and the kernels of only %d are sure to run at once", len(sharers), mostSharers)
	case info.CPUStreams || b.workers.index < 0: // The first rank of a GPU answers for the others.
		return kernels.MostBlocks, ""
	case len(sharers) == 1:
		return min(kernels.MostBlocks, info.Multiprocessors), ""
	}
	if b.old != nil && b.old.lease != nil {
		b.lease = b.old.lease.share()
	} else {
		b.lease = newLease(info.UUID, info.Multiprocessors, len(sharers))
	}
	r := b.region
	r.onRelease(func() error { r.dropLease(); return nil })
	return b.lease.blocks / len(sharers), "other multicast memory has the shared GPU's room for kernels that spin"
}
