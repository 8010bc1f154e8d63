package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// The sleeping pool has this many buffers, and each starts this much further into one run of random bytes.
const layerCount, layerShift = 128, 64

func (b *bench) sleepRows(ctx context.Context, s *gpumem.Stream) (err error) {
	layer := b.scaled(8*bytesize.GiB) / layerCount
	up, down, err := b.pinnedRates(ctx, s, layer*layerCount/8)
	if err != nil {
		return err
	}
	large, err := b.dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", PageSize: 8 * bytesize.MiB})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, large.Close()) }()
	for _, c := range []struct {
		pool   *gpumem.Allocator
		suffix string
		target float64
	}{{b.dev.Allocator(gpumem.GPU), "", 0.7}, {large, ", 8 MiB pages", 0}} {
		sleeps, wakes, err := b.timeSleeps(ctx, s, c.pool, layer)
		if err != nil {
			return err
		}
		size := layer * layerCount
		what := bytesize.Format(size) + c.suffix
		b.add(faster("Wake "+what, c.target, perGiB(us, wakes[1:], size), up))
		r := faster("Sleep again with the kept copy, "+what, c.target, perGiB(us, sleeps[1:], size), down)
		r.Note = fmt.Sprintf("the first, which pins, took %.0f ms", sleeps[0]/1e6)
		b.add(r)
	}
	return nil
}

func perGiB(who string, nanoseconds []float64, size int) figure {
	return figure{Who: who, Value: median(nanoseconds) / 1e6 * bytesize.GiB / float64(size), Unit: "ms/GiB"}
}

// pinnedRates times one driver copy each way between pinned and GPU memory.
func (b *bench) pinnedRates(ctx context.Context, s *gpumem.Stream, size int) (up, down figure, err error) {
	var ends [2]gpumem.Buffer
	for i, kind := range [...]gpumem.Kind{gpumem.GPU, gpumem.Pinned} {
		pool, poolErr := b.dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", Kind: kind, Strategy: gpumem.Direct})
		if poolErr != nil {
			return up, down, poolErr
		}
		defer func() { err = errors.Join(err, ends[i].Free(), pool.Close()) }() //nolint:gocritic // Both last for the whole call.
		if ends[i], err = pool.Alloc(s, size); err != nil {
			return up, down, err
		}
	}
	var rates [2]figure
	for to := range ends {
		times, err := repeat(1+b.Runs, func() (float64, error) {
			start := clock()
			err := errors.Join(ends[to].CopyFrom(s, ends[1-to]), s.Sync(ctx))
			return clock() - start, err
		})
		if err != nil {
			return up, down, err
		}
		rates[to] = perGiB("pinned copy", times[1:], size)
	}
	return rates[0], rates[1], nil
}

// timeSleeps checks every byte after the last wake, and leaves the pool empty. The first of its times are a warm-up.
func (b *bench) timeSleeps(ctx context.Context, s *gpumem.Stream, pool *gpumem.Allocator, layer int) (sleeps, wakes []float64, err error) {
	layers := make([]gpumem.Buffer, layerCount)
	defer func() {
		for _, buffer := range layers {
			err = errors.Join(err, buffer.Free())
		}
		err = errors.Join(err, pool.Sleep(ctx), pool.Wake(ctx)) // which lets the pages and the kept copy go
	}()
	noise := make([]byte, layer+layerCount*layerShift)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // It cannot fail.
	for i := range layers {
		if layers[i], err = pool.Alloc(s, layer); err != nil {
			return nil, nil, err
		}
		if _, err := layers[i].WriterAt(ctx, s).WriteAt(noise[i*layerShift:][:layer], 0); err != nil {
			return nil, nil, err
		}
	}
	for range 1 + b.Runs {
		start := clock()
		if err := pool.Sleep(ctx, gpumem.WithKeptCopy()); err != nil {
			return nil, nil, err
		}
		sleeps = append(sleeps, clock()-start)
		if left := pool.Stats().Reserved; left != 0 {
			return nil, nil, fmt.Errorf("the sleeping pool still has %s", bytesize.Format(left))
		}
		start = clock()
		if err := pool.Wake(ctx); err != nil {
			return nil, nil, err
		}
		wakes = append(wakes, clock()-start)
	}
	return sleeps, wakes, checkLayers(ctx, s, layers, noise)
}

func checkLayers(ctx context.Context, s *gpumem.Stream, layers []gpumem.Buffer, noise []byte) error {
	const checkers = 4
	var group errgroup.Group
	for first := range checkers {
		group.Go(func() error {
			got := make([]byte, layers[0].Len())
			for i := first; i < len(layers); i += checkers {
				if _, err := layers[i].ReaderAt(ctx, s).ReadAt(got, 0); err != nil {
					return err
				}
				if !bytes.Equal(got, noise[i*layerShift:][:len(got)]) {
					return fmt.Errorf("buffer %d woke with other bytes", i)
				}
			}
			return nil
		})
	}
	return group.Wait()
}
