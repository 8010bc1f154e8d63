// Package measure times gpumem beside the plain driver calls, for the benchmarks and the command line.
package measure

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/measure/plain"
)

// Times are medians in nanoseconds. Driver is 0 where there is no driver to compare with.
type Times struct{ Ours, Driver float64 }

// Timer measures on one stream of a device.
type Timer struct {
	dev    *gpumem.Device
	stream *gpumem.Stream
	plain  *plain.Driver // nil if the driver is not measured
	runs   int
}

// NewTimer takes each median over runs samples. It measures the driver too if asked to and the device is a GPU.
func NewTimer(dev *gpumem.Device, runs int, withDriver bool) (t *Timer, err error) {
	t = &Timer{dev: dev, runs: runs}
	if withDriver && (*core.Device)(dev).Info().CUDA {
		if t.plain, err = plain.Load("libcuda.so.1"); err != nil {
			return nil, err
		}
	}
	t.stream, err = dev.NewStream()
	return t, err
}

// Close leaves the device open.
func (t *Timer) Close() error { return t.stream.Close() }

// A sampler returns the nanoseconds that one operation took.
type sampler func() (float64, error)

// meanOf times count calls together, so that the clock costs them nothing.
func meanOf(count int, operation func() error) sampler {
	return func() (float64, error) {
		start := time.Now()
		for range count {
			if err := operation(); err != nil {
				return 0, err
			}
		}
		return float64(time.Since(start)) / float64(count), nil
	}
}

// compare lets the two take turns, so that a change in the machine's load meets both. Their first turn is a warm-up.
func (t *Timer) compare(ctx context.Context, ours, driver sampler) (Times, error) {
	// Samples of a millisecond are noisy and cheap, so there are more of them.
	const leastTime, mostPerRun = 100 * time.Millisecond, 8
	var oursTook, driverTook []float64
	for i, start := 0, time.Now(); i <= t.runs || i <= mostPerRun*t.runs && time.Since(start) < leastTime; i++ {
		oursTook, driverTook = append(oursTook, 0), append(driverTook, 0)
		err := ctx.Err()
		if err == nil {
			oursTook[i], err = ours()
		}
		if err == nil && t.plain != nil {
			err = t.dev.Do(func() (err error) {
				driverTook[i], err = driver()
				return err
			})
		}
		if err != nil {
			return Times{}, err
		}
	}
	return Times{Median(oursTook[1:]), Median(driverTook[1:])}, nil
}

// Median takes at least one sample.
func Median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// AllocAndFree times a pair of calls on the warm default pool, beside cuMemAlloc and cuMemFree.
func (t *Timer) AllocAndFree(ctx context.Context, size int) (Times, error) {
	return t.compare(ctx, meanOf(20_000, func() error {
		b, err := t.stream.Alloc(size)
		if err != nil {
			return err
		}
		return b.Free()
	}), meanOf(100, func() error { return t.plain.AllocAndFree(size) }))
}

// Pin times allocating pinned memory, beside cuMemHostAlloc.
func (t *Timer) Pin(ctx context.Context, size int) (Times, error) {
	return t.compare(ctx, func() (float64, error) {
		elapsed, _, err := PinOnce(t.dev, size)
		return elapsed, err
	}, func() (float64, error) {
		start := time.Now()
		addr, err := t.plain.Pin(size)
		elapsed := time.Since(start)
		if err != nil {
			return 0, err
		}
		return float64(elapsed), t.plain.Unpin(addr)
	})
}

// PinOnce uses a new pool, which has nothing to reuse.
func PinOnce(dev *gpumem.Device, size int) (nanoseconds float64, stats gpumem.AllocatorStats, err error) {
	start := time.Now()
	pool, err := dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", Kind: gpumem.Pinned})
	if err != nil {
		return 0, stats, err
	}
	block, err := pool.Alloc(nil, size)
	nanoseconds, stats = float64(time.Since(start)), pool.Stats()
	return nanoseconds, stats, errors.Join(err, block.Free(), pool.Close())
}
