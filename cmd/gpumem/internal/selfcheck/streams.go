package selfcheck

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// blockSize is among the large blocks, which all streams share.
const blockSize = 3<<19 + 7

// streamsCheck has streams take turns in one block. Then one frees it with a copy still to come, which another must not spoil.
func streamsCheck(w *worker) (path, detail string, err error) {
	const streams = 4
	a, err := w.newPool(gpumem.AllocatorConfig{})
	if err != nil {
		return "", "", err
	}
	path = pathOf(a)
	var first uintptr
	for i := range streams {
		s, err := w.newStream()
		if err != nil {
			return path, "", err
		}
		ptr, err := w.on(s).useABlock(a)
		if err != nil {
			return path, "", err
		}
		if first = cmp.Or(first, ptr); ptr != first {
			return path, "", fmt.Errorf("stream %d did not get the block that the others had finished with: %v", i, a.Stats())
		}
	}
	block, err := w.allocFilled(a, blockSize)
	if err == nil {
		err = w.freeUnderACopy(a, block, block.Free)
	}
	return path, fmt.Sprintf("%d streams in turn in one block of %s, and a free with work queued", streams, bytesize.Format(blockSize)), err
}

func (w *worker) useABlock(a *gpumem.Allocator) (ptr uintptr, err error) {
	block, err := w.allocFilled(a, blockSize)
	if err == nil {
		ptr, err = block.Ptr(w.s)
	}
	if err == nil {
		err = w.verify("a block that another stream has had", block.Buffer, block.want)
	}
	return ptr, errors.Join(err, block.Free(), w.s.Sync(w.ctx))
}

// freeUnderACopy frees a block that a stalled stream has yet to read, and writes to the pool's next block on another stream.
func (w *worker) freeUnderACopy(a *gpumem.Allocator, block filled, free func() error) error {
	const longestStall = time.Second // On a GPU the other stream may share a hardware queue with the stalled one.
	witness, witnessErr := w.newFilled(w.dev.Allocator(gpumem.GPU), block.Len())
	other, streamErr := w.newStream()
	if err := cmp.Or(witnessErr, streamErr, w.s.Sync(w.ctx)); err != nil {
		return errors.Join(err, free())
	}
	written := make(chan struct{})
	stall := func([][]byte) error {
		select {
		case <-written:
		case <-time.After(longestStall):
		}
		return nil
	}
	err := errors.Join(w.s.Run(stall), witness.CopyFrom(w.s, block.Buffer), free())
	if err == nil {
		var next gpumem.Buffer
		if next, err = a.Alloc(other, len(block.want)); err == nil {
			err = errors.Join(next.Fill(other, 0), other.Sync(w.ctx), next.Free())
		}
	}
	if close(written); err != nil {
		return err
	}
	return w.verify("a copy that was queued before the free", witness.Buffer, block.want)
}

// engineCheck does what an engine does, which knows a stream only by its handle and a block only by its address.
func engineCheck(w *worker) (path, detail string, err error) {
	const alignment = 64 << 10
	a, err := w.newPool(gpumem.AllocatorConfig{})
	if err != nil {
		return "", "", err
	}
	path = pathOf(a)
	engine, err := cabi.New(a)
	if err != nil {
		return path, "", err
	}
	w.atEnd(engine.Close)
	ptr, err := engine.Alloc(w.s.Handle(), blockSize, alignment)
	if err != nil {
		return path, "", err
	}
	if ptr%alignment != 0 {
		return path, "", fmt.Errorf("the block at %#x is not aligned to %s", ptr, bytesize.Format(alignment))
	}
	var block filled
	if block.Buffer, err = engine.Buffer(ptr); err == nil {
		block.want, err = w.fillRandom(block.Buffer)
	}
	if err == nil {
		err = w.freeUnderACopy(a, block, func() error { return engine.Free(ptr) })
	}
	return path, "an aligned block by a stream's handle, freed by its address with work queued; from Go, not through the C pointers", err
}
