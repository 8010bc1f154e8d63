package trace

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

// ErrCorrupt reports that a block did not keep what was written to it.
var ErrCorrupt = errors.New("memory corrupted")

// ringStamps is how many stamps are written or read back between waits for the streams.
const ringStamps = 16 << 10

// A verifier queues copies of stamps between blocks and a pinned ring. Only when the ring is full does it wait, and
// compare what came back. The ring has an allocator of its own, so it is no part of what a replay measures.
type verifier struct {
	trace   *Trace
	buffers []gpumem.Buffer  // the player's, by slot
	streams []*gpumem.Stream // the player's
	origins []origin         // by slot
	runs    []stampRun       // scratch

	allocator *gpumem.Allocator
	ring      gpumem.Buffer
	ringBytes []byte
	used      int // bytes of the ring
	readbacks []readback
	busy      map[*gpumem.Stream]bool
}

// An origin is the event that allocated a block, and its stream.
type origin struct{ event, stream uint32 }

// A stampedBlock is stamped and checked on the stream that allocated it, which orders the two.
type stampedBlock struct {
	buffer gpumem.Buffer
	stream *gpumem.Stream
	event  int
}

// A readback is a stampRun on its way from a block to the ring.
type readback struct {
	stampRun
	event int
	at    int // in the ring
}

func newVerifier(dev *gpumem.Device, t *Trace, buffers []gpumem.Buffer, streams []*gpumem.Stream) (v *verifier, err error) {
	v = &verifier{trace: t, buffers: buffers, streams: streams, origins: make([]origin, len(buffers)), busy: map[*gpumem.Stream]bool{}}
	v.allocator, err = dev.NewAllocator(gpumem.AllocatorConfig{Name: "replay stamps", Kind: gpumem.Pinned, Strategy: gpumem.Direct})
	if err != nil {
		return nil, err
	}
	if v.ring, err = v.allocator.Alloc(nil, ringStamps*stampSize); err == nil {
		v.ringBytes, err = v.ring.Bytes()
	}
	if err != nil {
		return nil, errors.Join(err, v.close())
	}
	return v, nil
}

func (v *verifier) close() error { return errors.Join(v.ring.Free(), v.allocator.Close()) }

func (v *verifier) stamp(ctx context.Context, allocation step) error {
	v.origins[allocation.slot] = origin{event: uint32(allocation.event), stream: allocation.stream}
	return v.transfer(ctx, allocation.slot, false)
}

// check queues the reading of a block's stamps. The block may be freed at once.
func (v *verifier) check(ctx context.Context, slot uint32) error {
	return v.transfer(ctx, slot, true)
}

// finish checks the blocks that are still live, and waits for all checks.
func (v *verifier) finish(ctx context.Context, slots []uint32) error {
	// Finish all writes first: one on another stream may overwrite a block that is about to be checked.
	if err := v.flush(ctx); err != nil {
		return err
	}
	for _, slot := range slots {
		if err := v.check(ctx, slot); err != nil {
			return err
		}
	}
	return v.flush(ctx)
}

// transfer queues the copies of all of a block's stamps: from the ring to write them, or to the ring to check them.
func (v *verifier) transfer(ctx context.Context, slot uint32, toRing bool) error {
	from := v.origins[slot]
	block := stampedBlock{buffer: v.buffers[slot], stream: v.streams[from.stream], event: int(from.event)}
	address, err := block.buffer.Ptr(block.stream)
	if err != nil {
		return err
	}
	v.runs = appendRuns(v.runs[:0], address, block.buffer.Len(), ringStamps)
	for _, r := range v.runs {
		if v.used+r.count*stampSize > len(v.ringBytes) {
			if err := v.flush(ctx); err != nil {
				return err
			}
		}
		at := v.used
		for i := range r.count {
			value := stampValue(block.event, r.offset+i*stampPage)
			if toRing {
				value = ^value // a copy that never arrives must not pass
			}
			binary.LittleEndian.PutUint64(v.ringBytes[v.used:], value)
			v.used += stampSize
		}
		if toRing {
			v.readbacks = append(v.readbacks, readback{stampRun: r, event: block.event, at: at})
		}
		v.busy[block.stream] = true
		if err := v.copyRun(block, r, at, toRing); err != nil {
			return fmt.Errorf("verify the block from %s: %w", v.trace.place(block.event), err)
		}
	}
	return nil
}

func (v *verifier) copyRun(block stampedBlock, r stampRun, at int, toRing bool) error {
	pitch := stampPage
	if r.count == 1 {
		pitch = r.width
	}
	dst, err := rows(block.buffer, r.offset, r.count, pitch)
	if err != nil {
		return err
	}
	src, err := rows(v.ring, at, r.count, r.width)
	if err != nil {
		return err
	}
	if toRing {
		dst, src = src, dst
	}
	if r.count == 1 {
		return dst.CopyFrom(block.stream, src)
	}
	return dst.CopyBlock(block.stream, src, gpumem.Block{Dim: 1, Count: r.width})
}

func rows(b gpumem.Buffer, offset, count, pitch int) (gpumem.Tensor, error) {
	view, err := b.Slice(offset, count*pitch)
	if err != nil {
		return gpumem.Tensor{}, err
	}
	return gpumem.AsTensor(view, dtype.Uint8, count, pitch)
}

// flush waits for the queued copies, compares what they read, and empties the ring.
func (v *verifier) flush(ctx context.Context) error {
	for s := range v.busy {
		if err := s.Sync(ctx); err != nil {
			return err
		}
	}
	for _, r := range v.readbacks {
		if err := v.compare(r); err != nil {
			return err
		}
	}
	clear(v.busy)
	v.used, v.readbacks = 0, v.readbacks[:0]
	return nil
}

func (v *verifier) compare(r readback) error {
	for i := range r.count {
		offset := r.offset + i*stampPage
		var want [stampSize]byte
		binary.LittleEndian.PutUint64(want[:], stampValue(r.event, offset))
		if got := v.ringBytes[r.at+i*stampSize:][:r.width]; !bytes.Equal(got, want[:r.width]) {
			return fmt.Errorf("%w: the block of %d bytes from %s holds %x at offset %d, where %x was written",
				ErrCorrupt, v.trace.size(r.event), v.trace.place(r.event), got, offset, string(want[:r.width]))
		}
	}
	return nil
}
