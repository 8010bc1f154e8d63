package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

func init() { register("busy", benchBusy) }

const (
	busyStreams, busyBytes = 256, 4 * bytesize.KiB
	busyPairs              = 2000
	// stallTimeout turns a call that waits for the stalled streams into an error rather than a hang.
	stallTimeout = 10 * time.Second
)

// pairTimer returns the nanoseconds of one pinned Alloc and Free on s. target is GPU memory for it to copy to.
type pairTimer func(pool *gpumem.Allocator, s *gpumem.Stream, target gpumem.Buffer, pairs int) (float64, error)

func benchBusy(b *bench) error {
	compare := func(name string, timer pairTimer) {
		b.add(within(name, 3, b.besideBusy(busyStreams, timer), b.besideBusy(0, timer).as("beside none")))
	}
	name := fmt.Sprintf("Pinned Alloc and Free beside %d busy streams", busyStreams)
	compare(name, timeIdlePairs)
	if !b.onGPU() { // A GPU's streams share a few hardware queues, so the copy would wait behind the stalled ones.
		compare(name+", with a copy and Sync between", timeUsedPairs)
	}
	return nil
}

func (b *bench) besideBusy(count int, timer pairTimer) figure {
	var times []float64
	_, err := b.withPool(gpumem.AllocatorConfig{Kind: gpumem.Pinned}, 2+count, func(pool *gpumem.Allocator, streams []*gpumem.Stream) error {
		s, gate, busy := streams[0], streams[1], streams[2:]
		// All memory is taken before the stall, since the driver may wait for the device when a pool grows.
		targets, sources := make([]gpumem.Buffer, 1+count), make([]gpumem.Buffer, count)
		defer freeAll(targets) //nolint:errcheck // as for a deferred Free
		defer freeAll(sources) //nolint:errcheck // as for a deferred Free
		var err error
		for i := 0; i < len(targets) && err == nil; i++ {
			targets[i], err = s.Alloc(busyBytes)
		}
		for i := 0; i < count && err == nil; i++ {
			sources[i], err = pool.Alloc(busy[i], busyBytes)
		}
		if err == nil {
			_, err = timer(pool, s, targets[count], 1)
		}
		if err != nil {
			return err
		}
		return whileStalled(gate, busy, func() (err error) {
			for i, other := range busy {
				if err := errors.Join(targets[i].CopyFrom(other, sources[i]), freeAll(sources[i:i+1])); err != nil {
					return err
				}
			}
			times, err = repeat(1+3*b.Runs, func() (float64, error) { return timer(pool, s, targets[count], b.scaled(busyPairs)) })
			return err
		})
	})
	if err != nil {
		return failed(us, err)
	}
	return figure{Who: us, Value: median(times[1:]), Unit: "ns/pair"} // The first run warms up.
}

// freeAll leaves zero Buffers, so it may be called again.
func freeAll(buffers []gpumem.Buffer) (err error) {
	for _, buffer := range buffers {
		err = errors.Join(err, buffer.Free())
	}
	clear(buffers)
	return err
}

// whileStalled holds the streams behind one event of gate until work returns.
func whileStalled(gate *gpumem.Stream, streams []*gpumem.Stream, work func() error) error {
	opened, err := gate.Device().NewEvent()
	if err != nil {
		return err
	}
	defer opened.Close()
	stall, resume := context.WithTimeout(context.Background(), stallTimeout)
	defer resume()
	err = errors.Join(gate.Run(func([][]byte) error { <-stall.Done(); return nil }), gate.Record(opened))
	for _, s := range streams {
		err = errors.Join(err, s.Wait(opened))
	}
	if err == nil {
		err = work()
	}
	if stall.Err() != nil {
		err = errors.Join(err, fmt.Errorf("the measurement outlasted the streams' stall of %v", stallTimeout))
	}
	resume()
	for _, s := range streams {
		err = errors.Join(err, s.Sync(context.Background()))
	}
	return errors.Join(err, gate.Sync(context.Background()))
}

func timeIdlePairs(pool *gpumem.Allocator, s *gpumem.Stream, _ gpumem.Buffer, pairs int) (float64, error) {
	start := clock()
	for range pairs {
		buffer, err := pool.Alloc(s, busyBytes)
		if err == nil {
			err = buffer.Free()
		}
		if err != nil {
			return 0, err
		}
	}
	return (clock() - start) / float64(pairs), nil
}

// timeUsedPairs leaves out the time of the copy and the wait, which would hide that of the pair.
func timeUsedPairs(pool *gpumem.Allocator, s *gpumem.Stream, target gpumem.Buffer, pairs int) (float64, error) {
	var total float64
	for range pairs {
		start := clock()
		buffer, err := pool.Alloc(s, busyBytes)
		total += clock() - start
		if err != nil {
			return 0, err
		}
		err = errors.Join(target.CopyFrom(s, buffer), s.Sync(context.Background()))
		start = clock()
		freeErr := buffer.Free()
		total += clock() - start
		if err := errors.Join(err, freeErr); err != nil {
			return 0, err
		}
	}
	return total / float64(pairs), nil
}
