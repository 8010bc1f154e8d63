package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/userbuf"
)

func init() { register("userbuf", benchUserBuffers) }

// benchUserBuffers needs only one rank, because a warm acquire involves no other.
func benchUserBuffers(b *bench) error {
	dev, counter, err := testdev.OpenWrapped(b.dev.Info().Name)
	if err != nil {
		return err
	}
	err = group.Run(context.Background(), 1, func(ctx context.Context, g *group.Group) error {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		for _, inUse := range []int{0, 100} {
			pool, err := userbuf.New(ctx, g, dev, userbuf.Config{BufferSize: 4096, MinSlots: inUse + 1})
			if err != nil {
				return err
			}
			others := make([]gpumem.Buffer, inUse)
			for i := 0; i < inUse && err == nil; i++ {
				others[i], err = pool.Acquire(ctx, s, 1)
			}
			if err == nil {
				name := fmt.Sprintf("User buffer acquire and release, %d others in use", inUse)
				err = b.meterAcquires(name, counter.Calls, func() error {
					buffer, err := pool.Acquire(ctx, s, 4096)
					return errors.Join(err, buffer.Free())
				})
			}
			for _, other := range others {
				err = errors.Join(err, other.Free())
			}
			if err = errors.Join(err, pool.Close(ctx)); err != nil {
				return err
			}
		}
		return nil
	})
	if errors.Is(err, errors.ErrUnsupported) {
		b.add(row{Name: "User buffer acquire and release", Verdict: notMeasured, Note: err.Error()})
		err = nil
	}
	return errors.Join(err, dev.Close())
}

func (b *bench) meterAcquires(name string, driverCalls func() int, pair func() error) error {
	pairs := b.scaled(200_000)
	var times, allocations, calls []float64
	var before, after runtime.MemStats
	for range b.Runs + 1 { // The first run warms up.
		runtime.ReadMemStats(&before)
		callsBefore, start := driverCalls(), clock()
		for range pairs {
			if err := pair(); err != nil {
				return err
			}
		}
		elapsed := clock() - start
		runtime.ReadMemStats(&after)
		times, calls = append(times, elapsed/float64(pairs)), append(calls, float64(driverCalls()-callsBefore))
		allocations = append(allocations, float64(after.Mallocs-before.Mallocs))
	}
	b.add(newRow(name, figure{Who: us, Value: median(times[1:]), Unit: "ns"}, nil))
	b.add(atMost(name+": Go allocations in a run", 0, figure{Who: us, Value: median(allocations[1:]), Unit: "allocations"}))
	b.add(atMost(name+": driver calls in a run", 0, figure{Who: us, Value: slices.Max(calls[1:]), Unit: "calls"}))
	return nil
}
