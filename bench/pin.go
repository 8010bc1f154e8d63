package main

import (
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/measure"
)

func init() { register("pin", benchPin, driverHostAlloc) }

func benchPin(b *bench) error {
	size := b.scaled(1 << 30)
	name := fmt.Sprintf("Pinning %.0f MiB", float64(size)/(1<<20))
	var stats gpumem.AllocatorStats
	times, err := repeat(b.Runs, func() (elapsed float64, err error) {
		elapsed, stats, err = measure.PinOnce(b.dev, size)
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
