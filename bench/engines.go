package main

import (
	"context"
	_ "embed" // for the PTX
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
)

func init() { register("engines", benchEngines) }

//go:embed spin.ptx
var spinPTX []byte

// hog is a stream whose kernel fills every multiprocessor. A nil one leaves the GPU idle.
type hog struct {
	s    *gpumem.Stream
	spin *gpumem.Kernel
}

// Work is timed from hogHeadStart after the launch of a kernel that takes hogTime.
const hogTime, hogHeadStart = 3 * time.Millisecond, time.Millisecond

func (b *bench) withHog(work func(*hog) error) error {
	module, err := b.dev.LoadModule(spinPTX)
	if err != nil {
		return err
	}
	defer module.Close()
	spin, err := module.Kernel("spin")
	if err != nil {
		return err
	}
	s, err := b.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	return work(&hog{s, spin})
}

// time returns the nanoseconds to queue the work on s and wait for it.
func (h *hog) time(s *gpumem.Stream, queue func() error) (took float64, err error) {
	if h != nil {
		const threads, blocksPerMultiprocessor = 256, 8
		blocks := blocksPerMultiprocessor * (*core.Device)(s.Device()).Info().Multiprocessors
		err = h.s.Launch(h.spin, gpumem.LaunchConfig{Grid: gpumem.Dim3{X: blocks}, Block: gpumem.Dim3{X: threads}}, uint64(hogTime))
		defer func() { err = errors.Join(err, h.s.Sync(context.Background())) }()
		for until := clock() + float64(hogHeadStart); clock() < until; {
			continue // Sleeping is too coarse.
		}
	}
	start := clock()
	err = errors.Join(err, queue(), s.Sync(context.Background()))
	return clock() - start, err
}

func (b *bench) timeBeside(h *hog, s *gpumem.Stream, who string, queue func() error) figure {
	times, err := repeat((1+b.Runs)*batchRepeats, func() (float64, error) { return h.time(s, queue) })
	if err != nil {
		return failed(who, err)
	}
	return figure{Who: who, Value: median(times[batchRepeats:]) / 1e3, Unit: "us"} // The first run warms up.
}

func benchEngines(b *bench) error {
	s, err := b.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	const count, size = 32, 256 << 10
	dst, src, copies, err := scatterInNewBuffers(s, count, size)
	defer src.Free()
	defer dst.Free()
	if err := errors.Join(err, b.dev.Preload()); err != nil {
		return err
	}
	name := fmt.Sprintf("CopyBatch, %d pinned blocks of %d KiB", count, size>>10)
	if err := b.compareWithBetter(name+", idle GPU", nil, s, dst, copies); err != nil || !b.onGPU() {
		return err
	}
	return b.withHog(func(h *hog) error { return b.compareWithBetter(name+", busy GPU", h, s, dst, copies) })
}

// compareWithBetter sets CopyBatch against the faster of its own kernel and a loop, which both skip its checks.
func (b *bench) compareWithBetter(name string, h *hog, s *gpumem.Stream, dst gpumem.Buffer, copies []gpumem.Copy) error {
	ranges, err := rangesOf(s, copies)
	if err := errors.Join(err, dst.Fill(s, 0)); err != nil {
		return err
	}
	ours := b.timeBeside(h, s, us, func() error { return s.CopyBatch(copies) })
	if err := verifyBatch(s, copies); err != nil {
		return err
	}
	if !b.Peers || !b.onGPU() {
		b.add(within(name, 1.2, ours, failed("a loop", errNoPeers)))
		return nil
	}
	better := b.timeBeside(h, s, "the kernel", func() error { return ops.CopyRanges((*core.Stream)(s), ranges) })
	worse := b.timeBeside(h, s, "a loop of cuMemcpyAsync", func() error { return copyInALoop(s, ranges) })
	if worse.Value < better.Value { // A failure has no value, so it is the one that shows.
		better, worse = worse, better
	}
	b.add(within(name, 1.2, ours, better).noting("%s: %s", worse.Who, &worse))
	return nil
}

func rangesOf(s *gpumem.Stream, copies []gpumem.Copy) ([]kernels.Range, error) {
	ranges := make([]kernels.Range, len(copies))
	for i, c := range copies {
		dst, dstErr := c.Dst.Ptr(s)
		src, srcErr := c.Src.Ptr(s)
		if err := errors.Join(dstErr, srcErr); err != nil {
			return nil, err
		}
		ranges[i] = kernels.Range{Dst: dst, Src: src, Size: c.Dst.Len()}
	}
	return ranges, nil
}

func copyInALoop(s *gpumem.Stream, ranges []kernels.Range) (err error) {
	drv, stream := (*core.Device)(s.Device()).Driver(), driver.Stream(s.Handle())
	for i := 0; i < len(ranges) && err == nil; i++ {
		err = drv.Copy(stream, ranges[i].Dst, ranges[i].Src, ranges[i].Size)
	}
	return err
}
