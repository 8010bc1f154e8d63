package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gpumem/gpumem"
)

// liveBytes counts a buffer from the return of its allocation to the call of its free.
type liveBytes struct{ now, peak atomic.Int64 }

func (l *liveBytes) add(bytes int) {
	now := l.now.Add(int64(bytes))
	for peak := l.peak.Load(); now > peak && !l.peak.CompareAndSwap(peak, now); {
		peak = l.peak.Load()
	}
}

// worker serves requests of a traffic on its own stream.
type worker struct {
	pool  *gpumem.Allocator
	s     *gpumem.Stream
	layer *gpumem.Kernel // nil on the host device
	live  *liveBytes
	mark  byte // every byte of its input, so that another worker's data shows in the reply

	input, reply gpumem.Buffer
	buffers      []gpumem.Buffer // the present request's, by slot; zero once freed
}

func (w *worker) pin() (err error) {
	pinned := w.s.Device().Allocator(gpumem.Pinned)
	if w.input, err = pinned.Alloc(w.s, inputBytes); err != nil {
		return err
	}
	if w.reply, err = pinned.Alloc(w.s, replyBytes); err != nil {
		return err
	}
	data, err := w.input.Bytes()
	for i := range data {
		data[i] = w.mark
	}
	return err
}

func (w *worker) unpin() error { return errors.Join(w.input.Free(), w.reply.Free()) }

// serve appends the time of each allocation to times.
func (w *worker) serve(request []op, times []float64) (_ []float64, err error) {
	w.buffers = w.buffers[:0]
	defer func() {
		for slot := range w.buffers {
			err = errors.Join(err, w.free(slot))
		}
	}()
	for _, o := range request {
		if o.Size == free {
			err = w.free(int(o.Slot))
		} else {
			var buffer gpumem.Buffer
			start := clock()
			if buffer, err = w.pool.Alloc(w.s, int(o.Size)); err != nil {
				return nil, err
			}
			times = append(times, clock()-start)
			w.live.add(int(o.Size))
			w.buffers = append(w.buffers, buffer)
			err = w.compute(int(o.Slot))
		}
		if err != nil {
			return nil, err
		}
	}
	return times, w.checkReply()
}

func (w *worker) free(slot int) error {
	buffer := w.buffers[slot]
	w.buffers[slot] = gpumem.Buffer{}
	w.live.add(-buffer.Len())
	return buffer.Free()
}

// compute queues the work that writes a new buffer.
func (w *worker) compute(slot int) error {
	const threads, mostBlocks = 256, 1024
	out := w.buffers[slot]
	if slot == 0 {
		input, err := w.input.Slice(0, out.Len())
		if err != nil {
			return err
		}
		return out.CopyFrom(w.s, input)
	}
	if w.layer == nil {
		return out.Fill(w.s, w.mark)
	}
	in := w.buffers[slot-1]
	shape := gpumem.LaunchConfig{Grid: gpumem.Dim3{X: min(out.Len()/16/threads+1, mostBlocks)}, Block: gpumem.Dim3{X: threads}}
	return w.s.Launch(w.layer, shape, out, uint64(out.Len()), in, uint64(in.Len()))
}

func (w *worker) checkReply() error {
	layers := len(w.buffers) - 1
	end, err := w.buffers[layers].Slice(w.buffers[layers].Len()-replyBytes, replyBytes)
	if err != nil {
		return err
	}
	data, err := w.reply.Bytes()
	if err != nil {
		return err
	}
	clear(data)
	if err := errors.Join(w.reply.CopyFrom(w.s, end), w.s.Sync(context.Background())); err != nil {
		return err
	}
	want := 0x01010101 * uint32(w.mark)
	if w.layer != nil {
		want += uint32(layers)
	}
	if got := binary.LittleEndian.Uint32(data); got != want {
		return fmt.Errorf("a reply begins with %#x, not %#x", got, want)
	}
	return nil
}
