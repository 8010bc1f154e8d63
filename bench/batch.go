package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ops"
)

func init() { register("batch", benchBatch) }

// batchRepeats is the batches in one timed run, since a single one is over in microseconds.
const batchRepeats = 8

func benchBatch(b *bench) error {
	s, err := b.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	return errors.Join(b.compareBatch(s, 1<<10, 50), b.compareBatch(s, 16<<10, 6))
}

func (b *bench) compareBatch(s *gpumem.Stream, size int, target float64) error {
	count := b.scaled(4096)
	dst, src, copies, err := scatterInNewBuffers(s, count, size)
	defer src.Free()
	defer dst.Free()
	if err != nil {
		return err
	}

	whole, queueing, err := b.timeQueue(s, batchRepeats, func() error { return s.CopyBatch(copies) })
	if err == nil {
		err = verifyBatch(s, copies)
	}
	if err != nil {
		return err
	}
	name := fmt.Sprintf("CopyBatch, %d pinned blocks of %d KiB", count, size>>10)
	b.add(faster(name, target, figure{Who: us, Value: whole / 1e3, Unit: "us"}, b.loopOfCopies(s, copies)))
	b.add(newRow(name+": queueing each", figure{Who: us, Value: queueing / float64(count), Unit: "ns"}, nil))
	return nil
}

// scatterInNewBuffers makes copies from pinned to GPU memory. The buffers are to be freed even after an error.
func scatterInNewBuffers(s *gpumem.Stream, count, size int) (dst, src gpumem.Buffer, copies []gpumem.Copy, err error) {
	const spread = 4
	if src, err = s.Device().Allocator(gpumem.Pinned).Alloc(s, spread*count*size); err != nil {
		return dst, src, nil, err
	}
	if dst, err = s.Alloc(src.Len()); err != nil {
		return dst, src, nil, err
	}
	copies, err = scatter(dst, src, count, size)
	return dst, src, copies, err
}

func scatter(dst, src gpumem.Buffer, count, size int) ([]gpumem.Copy, error) {
	data, err := src.Bytes()
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	random := rand.New(rand.NewPCG(1, uint64(size)))
	to, from := random.Perm(dst.Len()/size), random.Perm(src.Len()/size)
	copies := make([]gpumem.Copy, count)
	for i := 0; i < count && err == nil; i++ {
		if copies[i].Dst, err = dst.Slice(to[i]*size, size); err == nil {
			copies[i].Src, err = src.Slice(from[i]*size, size)
		}
	}
	return copies, err
}

// timeQueue returns the median nanoseconds to queue the work and wait for it, and to queue it alone.
func (b *bench) timeQueue(s *gpumem.Stream, repeats int, queue func() error) (whole, queueing float64, err error) {
	var queued []float64
	times, err := repeat((1+b.Runs)*repeats, func() (float64, error) {
		start := clock()
		err := queue()
		queued = append(queued, clock()-start)
		err = errors.Join(err, s.Sync(context.Background()))
		return clock() - start, err
	})
	if err != nil {
		return 0, 0, err
	}
	return median(times[repeats:]), median(queued[repeats:]), nil // The first run warms up.
}

func verifyBatch(s *gpumem.Stream, copies []gpumem.Copy) error {
	got := make([]byte, copies[0].Dst.Len())
	for i, c := range copies {
		want, err := c.Src.Bytes()
		if err := errors.Join(err, ops.Download(context.Background(), core.Handle(c.Dst).Buffer(), (*core.Stream)(s), got)); err != nil {
			return err
		}
		if !bytes.Equal(got, want) {
			return fmt.Errorf("block %d of the batch arrived with wrong bytes", i)
		}
	}
	return nil
}

// loopOfCopies calls the driver with addresses found beforehand, so that none of our checks count against it.
func (b *bench) loopOfCopies(s *gpumem.Stream, copies []gpumem.Copy) figure {
	const who = "a loop of cuMemcpyAsync"
	if !b.Peers || !b.onGPU() {
		return failed(who, errNoPeers)
	}
	ranges, err := rangesOf(s, copies)
	if err != nil {
		return failed(who, err)
	}
	whole, _, err := b.timeQueue(s, 1, func() error { return copyInALoop(s, ranges) })
	return figure{Who: who, Value: whole / 1e3, Unit: "us", err: err}
}
