package main

import (
	"context"
	_ "embed" // for the kernel
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

func init() { register("hostmap", benchHostmap) }

// hostmapBench has the mirror, and a kernel that adds up what it reads so that every run can be checked.
type hostmapBench struct {
	*bench
	ctx    context.Context
	s      *gpumem.Stream
	mirror *hostmap.Allocator
	sum    *gpumem.Kernel // nil on the host device
}

//go:embed sum.ptx
var sumPTX []byte

const hostmapRepeats = 30

func benchHostmap(b *bench) (err error) {
	h := hostmapBench{bench: b, ctx: context.Background()}
	if h.s, err = b.dev.NewStream(); err != nil {
		return err
	}
	defer h.s.Close()
	if b.onGPU() {
		module, err := b.dev.LoadModule(sumPTX)
		if err != nil {
			return err
		}
		defer module.Close()
		if h.sum, err = module.Kernel("sum"); err != nil {
			return err
		}
	}
	if h.mirror, err = hostmap.New(h.ctx, b.dev, hostmap.Config{Path: hostmap.Mirror}); err != nil {
		return err
	}
	b.add(faster("Mirror: a 64-byte write that a kernel then reads", 30, h.smallWrite(us, h.mirror), h.smallManagedWrite()))
	return errors.Join(h.scatteredWrites(), h.kernelReads(), h.mirror.Close())
}

func (h hostmapBench) smallManagedWrite() figure {
	const who = "managed memory"
	if !h.Peers || !h.onGPU() {
		return failed(who, errNoPeers)
	}
	managed, err := hostmap.New(h.ctx, h.dev, hostmap.Config{Path: hostmap.Managed})
	if err != nil {
		return failed(who, err)
	}
	f := h.smallWrite(who, managed)
	f.err = errors.Join(f.err, managed.Close())
	return f
}

func (h hostmapBench) smallWrite(who string, a *hostmap.Allocator) figure {
	block, err := a.Alloc(64)
	if err != nil {
		return failed(who, err)
	}
	defer block.Free()
	data, round := make([]byte, block.Len()), uint32(0)
	return h.timeSum(who, block.Buffer(), func() (uint32, error) {
		round++
		binary.LittleEndian.PutUint32(data, round)
		_, err := block.WriteAt(data, 0)
		return round, errors.Join(err, a.Flush(h.ctx, block.All()))
	})
}

// scatteredWrites counts the CPU's writes against us. The peer's bytes are in pinned memory already.
func (h hostmapBench) scatteredWrites() error {
	const count, size, spread = 1000, 256, 64
	block, err := h.mirror.Alloc(count * size * spread)
	if err != nil {
		return err
	}
	defer block.Free()
	src, err := h.dev.Allocator(gpumem.Pinned).Alloc(h.s, count*size)
	if err != nil {
		return err
	}
	defer src.Free()
	copies, err := scatter(block.Buffer(), src, count, size)
	data, offsets, ranges := make([][]byte, count), make([]int, count), make([]hostmap.Range, count)
	for i := 0; i < count && err == nil; i++ {
		data[i], err = copies[i].Src.Bytes()
		offsets[i] = core.Handle(copies[i].Dst).Buffer().Offset()
	}
	if err != nil {
		return err
	}
	whole, _, err := h.timeQueue(h.s, hostmapRepeats, func() error {
		for i, offset := range offsets {
			if _, err := block.WriteAt(data[i], int64(offset)); err != nil {
				return err
			}
			ranges[i] = block.Range(offset, size)
		}
		return h.mirror.Flush(h.ctx, ranges...)
	})
	if err = errors.Join(err, verifyBatch(h.s, copies)); err == nil {
		h.add(faster("Mirror: 1,000 scattered 256-byte writes", 10, microseconds(us, whole), h.loopOfCopies(h.s, copies)))
	}
	return err
}

// kernelReads uses several times a GPU's cache.
func (h hostmapBench) kernelReads() error {
	size := bytesize.RoundUp(h.scaled(256*bytesize.MiB), 16)
	if !h.onGPU() {
		size = min(size, 4*bytesize.MiB) // One goroutine stands in for the kernel.
	}
	block, err := h.mirror.Alloc(size)
	if err != nil {
		return err
	}
	defer block.Free()
	ordinary, err := h.s.Alloc(size)
	if err != nil {
		return err
	}
	defer ordinary.Free()
	if err := errors.Join(block.Buffer().Fill(h.s, 1), ordinary.Fill(h.s, 1)); err != nil {
		return err
	}
	unchanged := func() (uint32, error) { return 0x01010101 * uint32(size/4), nil }
	peer := failed("the default pool", errNoPeers)
	if h.Peers && h.onGPU() {
		peer = h.timeSum(peer.Who, ordinary, unchanged)
	}
	h.add(within("Mirror: a kernel reads "+bytesize.Format(size), 1.05, h.timeSum(us, block.Buffer(), unchanged), peer))
	return nil
}

// timeSum times prepare, a kernel that reads all of data, and the wait for it. prepare returns the sum of data's words.
func (h hostmapBench) timeSum(who string, data gpumem.Buffer, prepare func() (uint32, error)) figure {
	const threads, mostBlocks = 256, 1024
	blocks := min(data.Len()/16/threads+1, mostBlocks)
	totals, err := h.dev.Allocator(gpumem.GPU).Alloc(h.s, 4*threads*blocks, gpumem.WithZeros())
	if err != nil {
		return failed(who, err)
	}
	defer totals.Free()
	shape := gpumem.LaunchConfig{Grid: gpumem.Dim3{X: blocks}, Block: gpumem.Dim3{X: threads}}
	var want uint32
	whole, _, err := h.timeQueue(h.s, hostmapRepeats, func() error {
		sum, err := prepare()
		if want += sum; err != nil {
			return err
		}
		if h.sum == nil {
			return h.s.Run(sumOnHost, totals, data)
		}
		return h.s.Launch(h.sum, shape, totals, data, uint64(data.Len()))
	})
	got := make([]byte, totals.Len())
	if err == nil {
		_, err = totals.ReaderAt(h.ctx, h.s).ReadAt(got, 0)
	}
	if err == nil && sumOfWords(got) != want {
		err = fmt.Errorf("the kernel's sum is %d, not %d", sumOfWords(got), want)
	}
	return figure{Who: who, Value: whole / 1e3, Unit: "us", err: err}
}

func sumOnHost(buffers [][]byte) error {
	totals, data := buffers[0], buffers[1]
	binary.LittleEndian.PutUint32(totals, binary.LittleEndian.Uint32(totals)+sumOfWords(data))
	return nil
}

func sumOfWords(data []byte) (sum uint32) {
	for word := range slices.Chunk(data, 4) {
		sum += binary.LittleEndian.Uint32(word)
	}
	return sum
}
