package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

func init() { register("serving", benchServing) }

func benchServing(b *bench) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	s, err := b.dev.NewStream()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	return errors.Join(b.sleepRows(ctx, s), b.growRow(ctx, s), b.crowdRow(ctx))
}

func (b *bench) growRow(ctx context.Context, s *gpumem.Stream) error {
	step := bytesize.RoundUp(b.scaled(64*bytesize.MiB), 2*bytesize.MiB)
	size := bytesize.RoundUp(b.scaled(4*bytesize.GiB), step)
	inPlace, err := b.timeGrowth(ctx, s, size, step, gpumem.WithMaxSize(2*size))
	if err != nil {
		return err
	}
	moving, err := b.timeGrowth(ctx, s, size, step)
	if err != nil {
		return err
	}
	name := fmt.Sprintf("Growing %s by %s", bytesize.Format(size), bytesize.Format(step))
	b.add(faster(name, 5, milliseconds(us, inPlace), milliseconds("fresh pages and a copy", moving)))
	return nil
}

// timeGrowth uses a new pool for each run, so that every page is fresh.
func (b *bench) timeGrowth(ctx context.Context, s *gpumem.Stream, size, step int, opts ...gpumem.AllocOption) ([]float64, error) {
	return repeat(b.Runs, func() (_ float64, err error) {
		pool, err := b.dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench"})
		if err != nil {
			return 0, err
		}
		defer func() { err = errors.Join(err, pool.Close()) }()
		cache, err := pool.Alloc(s, size, opts...)
		if err != nil {
			return 0, err
		}
		defer cache.Free()
		if err := errors.Join(cache.Fill(s, 7), s.Sync(ctx)); err != nil {
			return 0, err
		}
		start := clock()
		grown, err := cache.Resize(s, size+step)
		if err = errors.Join(err, s.Sync(ctx)); err != nil {
			return 0, err
		}
		return clock() - start, expectByte(ctx, s, grown, size-1, 7)
	})
}

func expectByte(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer, offset int, want byte) error {
	got := []byte{0}
	if _, err := b.ReaderAt(ctx, s).ReadAt(got, int64(offset)); err != nil || got[0] == want {
		return err
	}
	return fmt.Errorf("byte %d is %d, not %d", offset, got[0], want)
}

func (b *bench) crowdRow(ctx context.Context) (err error) {
	const crowd, streamCount = 1000, 8
	limit := bytesize.RoundUp(b.scaled(bytesize.GiB), 16*bytesize.MiB)
	pool, err := b.dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", Limit: limit})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, pool.Close()) }()
	var streams [streamCount]*gpumem.Stream
	for i := range streams {
		if streams[i], err = b.dev.NewStream(); err != nil {
			return err
		}
		defer streams[i].Close() //nolint:errcheck,gocritic // Their work has been waited for.
	}
	var group errgroup.Group
	random, mean := rand.New(rand.NewPCG(1, 2)), 10*limit/crowd+1 //nolint:gosec // The same sizes in every run.
	start := clock()
	for i := range crowd / 2 {
		spread := random.IntN(mean)
		for _, size := range [...]int{mean - spread, mean + spread} {
			group.Go(func() error { return serveOne(ctx, pool, streams[i%streamCount], size, byte(i)) })
		}
	}
	if err := group.Wait(); err != nil {
		return err
	}
	elapsed, stats := clock()-start, pool.Stats()
	r := within("1,000 goroutines ask for ten times the limit: peak reserved", 1, mebibytes(us, stats.PeakReserved), mebibytes("limit", limit))
	r.Note = fmt.Sprintf("all finished in %.0f ms, %d waited, %d page moves", elapsed/1e6, stats.Waits, stats.PageMoves)
	b.add(r)
	return nil
}

// serveOne keeps its memory for long enough that the whole crowd has arrived before much is freed.
func serveOne(ctx context.Context, pool *gpumem.Allocator, s *gpumem.Stream, size int, value byte) error {
	buffer, err := pool.AllocWait(ctx, s, size)
	if err != nil {
		return err
	}
	defer buffer.Free()
	if err := buffer.Fill(s, value); err != nil {
		return err
	}
	time.Sleep(20 * time.Millisecond)
	return expectByte(ctx, s, buffer, size-1, value)
}
