package main

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
)

func init() { register("pin", benchPin, driverHostAlloc) }

func benchPin(b *bench) error {
	size := b.scaled(1 << 30)
	name := fmt.Sprintf("Pinning %.0f MiB", float64(size)/(1<<20))
	var stats gpumem.AllocatorStats
	times, err := repeat(b.Runs, func() (elapsed float64, err error) {
		elapsed, stats, err = pinOnce(b.dev, size)
		return elapsed, err
	})
	if err != nil {
		return err
	}
	theirs, err := b.peers[driverHostAlloc].ask("pin", b.Runs, size)
	peer := failed(driverHostAlloc.name, err)
	if err == nil {
		peer = milliseconds(driverHostAlloc.name, theirs.Nanoseconds)
	}
	b.add(faster(name, 5, milliseconds(us, times), peer))
	b.add(atMost(name+": reserved beyond the request", 2, mebibytes(us, stats.PeakReserved-size)))
	return nil
}

func milliseconds(who string, nanoseconds []float64) figure {
	return figure{Who: who, Value: median(nanoseconds) / 1e6, Unit: "ms"}
}

// pinOnce uses a new pool, which has nothing to reuse.
func pinOnce(dev *gpumem.Device, size int) (elapsed float64, stats gpumem.AllocatorStats, err error) {
	start := clock()
	pool, err := dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", Kind: gpumem.Pinned})
	if err != nil {
		return 0, stats, err
	}
	block, err := pool.Alloc(nil, size)
	elapsed, stats = clock()-start, pool.Stats()
	return elapsed, stats, errors.Join(err, block.Free(), pool.Close())
}
