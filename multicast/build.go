package multicast

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

// builder makes a region. Each step ends with the ranks exchanging their errors, so all go on or stop together.
type builder struct {
	*region
	ctx    context.Context
	old    *region // whose contents to keep, if any
	stream *core.Stream
	unit   int         // of the stride and the base
	page   driver.Page // of this rank's block

	inProcess         []bool // by rank; see siblings
	processHasRanks   bool   // some process has two ranks on GPUs
	processesShareGPU bool
}

// build makes a region. It joins the first collective call even if this rank's arguments are invalid, so that the other
// ranks get the error too.
func build(ctx context.Context, g *ranks.Group, dev *core.Device, req request, invalid error, old *region) (*region, error) {
	if invalid == nil {
		if invalid = dev.Enter(); invalid == nil {
			defer dev.Exit()
		}
	}
	if err := g.Same(ctx, "multicast alloc", fmt.Sprintf("%v on %s", req, dev.Info().Backend), invalid); err != nil {
		return nil, err
	}
	b := &builder{ctx: ctx, old: old, region: &region{request: req, g: g, dev: dev, rank: g.Rank(), ranks: g.Size()}}
	defer b.finish()
	for _, step := range []func() error{
		b.gatherTopology, b.chooseHandles, b.choosePath, b.mapBlocks, b.setUpSignals, b.chooseBarrier,
		b.fill, b.verifyPeers, b.setUpSwitch, b.watch,
	} {
		if err := step(); err != nil {
			b.free()
			return nil, err
		}
	}
	g.Attached().Store(b.region, nil)
	return b.region, nil
}

func (b *builder) finish() {
	_ = b.stream.Close() // If that fails, the device closes it.
	if b.page != 0 {
		b.releasePage(b.page)
	}
}

func (b *builder) releasePage(page driver.Page) {
	b.dev.Undo([]func() error{func() error { return b.extensions().ReleasePage(page) }})
}

func (b *builder) agree(step string, outcome error) error {
	return wrapStep(step, b.g.Agree(b.ctx, "multicast: "+step, outcome))
}

func wrapStep(step string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", step, err)
}

// syncStream waits for the builder's stream, even if queueing failed part of the way.
func (b *builder) syncStream(queueErr error) error {
	return errors.Join(queueErr, b.stream.Sync(b.ctx))
}

func (b *builder) mapBlocks() error {
	b.layout = newLayout(b.size, b.ranks, b.unit)
	step := fmt.Sprintf("allocate and map %s for each rank", bytesize.Format(b.stride))
	createErr := b.createBlock()
	return b.exchangePages(step, b.page, createErr, func(rank int, page driver.Page) error {
		defer b.releasePage(page)
		return b.explainMapError(rank, b.mapAt(rank, page))
	})
}

// explainMapError names the usual reason why the driver will not map another GPU's block.
func (b *builder) explainMapError(rank int, err error) error {
	sameGPU := b.workers.workerOf[rank] == b.workers.workerOf[b.rank]
	if err == nil || sameGPU || b.extensions().Peers == nil || errors.Is(err, driver.ErrOutOfMemory) {
		return err
	}
	return fmt.Errorf("%w; its GPU needs peer access to that of rank %d (see nvidia-smi topo -p2p r); without that, use package nccl", err, rank)
}

func (b *builder) createBlock() (err error) {
	if b.stride > core.MaxSize/(b.ranks+2) {
		return fmt.Errorf("%w: a process has too few addresses for %d such blocks", driver.ErrOutOfMemory, b.ranks)
	}
	create := b.extensions().CreateSharedPage
	if b.info.Handles == Fabric {
		create = b.extensions().CreateFabricPage
	}
	if b.page, err = create(b.stride); err != nil {
		return err
	}
	r, span := b.region, b.ranks*b.stride
	if b.info.Path == Switch {
		span += b.stride
	}
	reserved := span + b.unit - b.dev.Info().PageSize
	start, err := b.extensions().Reserve(reserved)
	if err != nil {
		return err
	}
	r.onRelease(func() error { return r.extensions().Unreserve(start, reserved) })
	r.base = uintptr(bytesize.RoundUp(int(start), b.unit))
	if r.owner, err = r.dev.Wrap(r.base, span, core.Wrapping{Kind: driver.GPU, KindKnown: true, Release: r.release}); err != nil {
		return err
	}
	return b.mapAt(b.rank, b.page)
}

// mapAt places a page in a rank's slot, or in the one after the last.
func (r *region) mapAt(slot int, page driver.Page) error {
	addr := r.block(slot)
	if err := r.extensions().Map(addr, r.stride, page); err != nil {
		return err
	}
	r.onRelease(func() error { return r.extensions().Unmap(addr, r.stride) })
	return r.extensions().Grant(addr, r.stride)
}

func (b *builder) setUpSignals() error {
	const step = "set up signals"
	b.initSequences()
	if !b.g.OneNode() {
		b.words = driver.Words{Device: b.base, Size: b.ranks * b.stride}
		b.firstInbox, b.inboxPitch = b.inbox, b.stride
		b.info.Signals = "stream memory operations on device memory"
		return b.agree(step, b.addReleaseStreams())
	}
	var f *os.File
	var err error
	if b.rank == 0 {
		f, err = shm.Create("gpumem-signals", sharedStateSize(b.ranks))
	}
	return b.exchangeFiles(step, f, err, func(_ int, f *os.File) error { return b.mapSharedState(f) })
}

func (b *builder) mapSharedState(f *os.File) error {
	words, unmap, err := ops.MapWords(b.dev, f, sharedStateSize(b.ranks))
	if err != nil {
		return err
	}
	b.onRelease(func() error { unmap(); return nil })
	b.words, b.inboxPitch, b.shared = words, inboxSize(b.ranks), &sharedState{words.Host, b.ranks}
	b.shared.reset(b.rank, b.firstCount)
	b.meetSiblings(b.inProcess)
	switch {
	case words.Refusal != nil:
		b.info.Signals = fmt.Sprintf("the CPU, in stream order (the GPU cannot reach shared host memory: %v)", words.Refusal)
	case b.dev.Info().CPUStreams:
		b.info.Signals = "shared host memory"
	default:
		b.info.Signals = "stream memory operations on shared host memory"
	}
	return nil
}

// fill initialises this rank's block. Every rank finishes that before any goes on, so it cannot erase a peer's write.
func (b *builder) fill() error { return b.agree("clear the memory", b.syncStream(b.queueFill())) }

func (b *builder) queueFill() error {
	block, err := b.partOf(b.rank, 0, b.end)
	if err == nil && !b.dev.Info().ZeroedPages {
		err = ops.Fill(block, b.stream, 0, 1)
	}
	if err != nil {
		return err
	}
	tail, err := b.partOf(b.rank, b.table, b.end-b.table)
	if err == nil {
		err = ops.Upload(b.ctx, tail, b.stream, b.initialTail())
	}
	if err != nil || b.old == nil {
		return err
	}
	return errors.Join(b.copyFromOld(0, 0, min(b.size, b.old.size)), b.copyFromOld(b.pad, b.old.pad, padSize))
}

// initialTail is the first contents of the block from the address tables to its end.
func (b *builder) initialTail() []byte {
	tail := make([]byte, b.end-b.table)
	at := func(offset int) []byte { return tail[offset-b.table:] }
	for rank := range b.ranks {
		binary.LittleEndian.PutUint64(at(b.table+rank*addressSize), uint64(b.block(rank)))
		binary.LittleEndian.PutUint64(at(b.padTable+rank*addressSize), uint64(b.block(rank))+uint64(b.pad))
	}
	copy(at(b.selfTest+b.rank*patternSize), selfTestPattern(b.rank+1))
	for offset := b.inbox; offset < b.end; offset += wordSize {
		binary.LittleEndian.PutUint32(at(offset), firstValue(offset-b.inbox, b.firstCount))
	}
	return tail
}

func (b *builder) copyFromOld(to, from, size int) error {
	dst, dstErr := b.partOf(b.rank, to, size)
	src, srcErr := b.old.partOf(b.rank, from, size)
	if err := errors.Join(dstErr, srcErr); err != nil {
		return err
	}
	return ops.CopyFrom(dst, b.stream, src)
}

// loadKernels loads the kernels now, because loading may wait for a stream that waits for another rank.
func (b *builder) loadKernels() (err error) {
	b.kernels = kernels.Portable()
	if info := b.dev.Info(); info.ComputeMajor >= 9 && info.Driver != "12.0" && info.Driver != "12.1" {
		b.kernels = kernels.Hopper()
	}
	if b.stream, err = b.dev.NewStream(0); err != nil {
		return err
	}
	return ops.LoadBuiltin(b.dev, b.kernels.All()...)
}
