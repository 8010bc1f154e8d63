package main

import (
	"errors"
	"math"
	"slices"

	"github.com/gpumem/gpumem"
)

// served is how one allocator did on a list of requests.
type served struct {
	peakReserved, peakLive figure
	median, tail           figure // of the allocation call; the tail is the 99.9th percentile
	calls                  int    // that were timed
}

// newServed takes an answer that has the time of each allocation after the warm-up.
func newServed(who string, a answer, err error) served {
	if err == nil && len(a.Nanoseconds) == 0 {
		err = errors.New("it timed no allocation")
	}
	if err != nil {
		f := failed(who, err)
		return served{peakReserved: f, peakLive: f, median: f, tail: f}
	}
	return served{
		peakReserved: mebibytes(who, a.PeakReserved),
		peakLive:     mebibytes("peak live", a.PeakLive),
		median:       figure{Who: who, Value: median(a.Nanoseconds), Unit: "ns"},
		tail:         figure{Who: who, Value: percentile(a.Nanoseconds, 99.9), Unit: "ns"},
		calls:        len(a.Nanoseconds),
	}
}

// percentile is the least sample that percent of them do not exceed.
func percentile(samples []float64, percent float64) float64 {
	above := int(math.Floor(float64(len(samples))*(100-percent)/100 + 1e-9)) // 100-99.9 is not exact
	return slices.Sorted(slices.Values(samples))[len(samples)-1-above]
}

// overLive is the side's peak reserved over its own peak live.
func (s served) overLive() float64 { return s.peakReserved.Value / s.peakLive.Value }

// addServed compares our side with a peer. A target of 0 is none.
func (b *bench) addServed(name string, ours, theirs served, reservedTarget, medianTarget, tailTarget float64) {
	reserved := within(name+": peak reserved", reservedTarget, ours.peakReserved, theirs.peakReserved)
	tail := faster(name+": 99.9th percentile of Alloc", tailTarget, ours.tail, theirs.tail)
	if ours.calls > 0 && theirs.calls > 0 {
		reserved = reserved.noting("%.2fx and %.2fx their peak live", ours.overLive(), theirs.overLive())
		tail = tail.noting("of %d and %d calls", ours.calls, theirs.calls)
	}
	b.add(reserved)
	b.add(faster(name+": median Alloc", medianTarget, ours.median, theirs.median))
	b.add(tail)
}

// withPool gives use a new allocator and new streams, and returns the most that the allocator reserved.
func (b *bench) withPool(config gpumem.AllocatorConfig, streamCount int, use func(*gpumem.Allocator, []*gpumem.Stream) error) (peakReserved int, err error) {
	config.Name = "bench"
	pool, err := b.dev.NewAllocator(config)
	if err != nil {
		return 0, err
	}
	var streams []*gpumem.Stream
	defer func() {
		err = errors.Join(err, pool.Close())
		for _, s := range streams {
			err = errors.Join(err, s.Close())
		}
	}()
	for range streamCount {
		s, err := b.dev.NewStream()
		if err != nil {
			return 0, err
		}
		streams = append(streams, s)
	}
	err = use(pool, streams)
	return pool.Stats().PeakReserved, err
}
