package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/trace"
)

func init() { register("limit", benchLimit) }

// benchLimit replays each trace in barely more memory than it needs. No target here is a time, so the GPU and the
// host device run side by side.
func benchLimit(b *bench) error {
	traces := b.loadTraces()
	hostRows := make(chan row, len(traces))
	go func() {
		for _, t := range traces {
			hostRows <- underLimit("host", t)
		}
	}()
	for _, t := range traces {
		if b.onGPU() {
			b.add(underLimit(b.dev.Info().Name, t))
		}
	}
	for range traces {
		b.add(<-hostRows)
	}
	return nil
}

func underLimit(device string, t namedTrace) row {
	const target = "finishes, verified"
	name := fmt.Sprintf("%s, limit 1.02x peak live, on %s", t.name, device)
	limit := t.peakLive + t.peakLive/50
	result, err := replayVerified(device, t.log, limit)
	if err != nil {
		return newRow(name, failed(us, err), nil).judge(target, false)
	}
	reserved := result.Stats.PeakReserved
	r := within(name, 0, mebibytes(us, reserved), mebibytes("peak live", t.peakLive)).judge(target, reserved <= limit)
	r.Note = fmt.Sprintf("%d page moves, %.1f s", result.Stats.PageMoves, result.Cold.Seconds())
	return r
}

func replayVerified(device string, log *trace.Trace, limit int) (*trace.Result, error) {
	// The host device's pages are sparse, so it can be given more than the machine has.
	dev, err := gpumem.Open(device, gpumem.WithHostCapacity(2*limit))
	if err != nil {
		return nil, err
	}
	config := trace.ReplayConfig{Allocator: gpumem.AllocatorConfig{Kind: gpumem.GPU, Limit: limit}, Verify: true}
	result, err := trace.Replay(context.Background(), dev, log, config)
	return result, errors.Join(err, dev.Close())
}
