package main

import (
	_ "embed" // for the kernel
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

func init() { register("workers", benchWorkers, torchDefault, torchExpandable, driverAsync) }

//go:embed layer.ptx
var layerPTX []byte

const (
	workerCount, mostInFlight = 32, 4
	inputBytes, replyBytes    = bytesize.MiB, bytesize.KiB // the most that a request copies in; what it copies out
)

// traffic is the requests that all sides serve. Request i goes to worker i % workerCount, and each that ends lets
// the next one in. peer/workers.h is the peers' side.
type traffic struct {
	// A request's first buffer is copied in, and a kernel computes each later one from the one before. The reply is the
	// end of the last. Whatever its list has not freed is freed once the reply has arrived.
	requests [][]op
	warmUp   int // requests that are not timed
}

// drawTraffic gives each request a log-uniform scale, and 8 to 16 buffers of an eighth of that to all of it. Three in
// four are temporaries, freed once their reader is queued; the rest last, as a cache of keys and values does.
func drawTraffic(warmUp, timed, largest int) traffic {
	const least = 32 * bytesize.KiB
	random := rand.New(rand.NewPCG(3, 4))
	logUniform := func(low, high float64) float64 { return low * math.Pow(high/low, random.Float64()) }
	t := traffic{make([][]op, warmUp+timed), warmUp}
	for i := range t.requests {
		scale := logUniform(least, float64(max(largest, least)))
		for slot := range 8 + random.Uint32N(9) {
			size := bytesize.RoundUp(int(logUniform(scale/8, scale)), 16)
			if slot == 0 {
				size = min(size, inputBytes)
			}
			t.requests[i] = append(t.requests[i], op{Size: int64(size), Slot: slot})
			if slot > 0 && random.IntN(4) > 0 {
				t.requests[i] = append(t.requests[i], op{Size: free, Slot: slot - 1})
			}
		}
	}
	return t
}

func benchWorkers(b *bench) error {
	const name = "32 workers"
	largest := b.scaled(384 * bytesize.MiB)
	if !b.onGPU() {
		largest = min(largest, 4*bytesize.MiB) // The CPU stands in for the kernels.
	}
	t := drawTraffic(b.scaled(500), max(b.scaled(5000), 2*workerCount), largest)
	a, err := b.medianRun(func() (answer, error) { return b.serveTraffic(t) })
	ours, ourPace := newServed(us, a, err), t.pace(us, a, err)
	b.add(within(name+": peak reserved", 0, ours.peakReserved, ours.peakLive))
	b.add(newRow(name+": median Alloc", ours.median, nil))
	for _, spec := range []peerSpec{driverAsync, torchDefault, torchExpandable} {
		target := 0.0
		if spec == driverAsync {
			target = 1
		}
		a, err := b.medianRun(func() (answer, error) { return b.peers[spec].serveTraffic(t) })
		b.addServed(name, ours, newServed(spec.name, a, err), target, 0, target)
		theirPace := t.pace(spec.name, a, err)
		r := faster(name+": throughput", 0, ourPace, theirPace)
		if r.Ratio > 0 {
			r = r.noting("%.0f and %.0f requests a second", 1e6/ourPace.Value, 1e6/theirPace.Value)
		}
		b.add(r)
	}
	return nil
}

// medianRun picks the run with the median peak. That depends on which requests happen to meet, and varies by a fifth.
func (b *bench) medianRun(run func() (answer, error)) (_ answer, err error) {
	runs := make([]answer, b.Runs)
	for i := range runs {
		if runs[i], err = run(); err != nil {
			return runs[i], err
		}
	}
	slices.SortFunc(runs, func(x, y answer) int { return x.PeakReserved - y.PeakReserved })
	return runs[len(runs)/2], nil
}

// pace is throughput as a time, since a figure is better when less.
func (t traffic) pace(who string, a answer, err error) figure {
	return figure{Who: who, Value: a.Elapsed / 1e3 / float64(len(t.requests)-t.warmUp), Unit: "us/request", err: err}
}

func (p *peer) serveTraffic(t traffic) (answer, error) {
	args := []any{workerCount, mostInFlight, inputBytes, replyBytes, t.warmUp, layerPTX, len(t.requests)}
	for _, request := range t.requests {
		args = append(args, request)
	}
	return p.ask("workers", args...)
}

func (b *bench) serveTraffic(t traffic) (a answer, err error) {
	var layer *gpumem.Kernel
	if b.onGPU() {
		module, err := b.dev.LoadModule(layerPTX)
		if err != nil {
			return a, err
		}
		defer module.Close()
		if layer, err = module.Kernel("layer"); err != nil {
			return a, err
		}
	}
	peak, err := b.withPool(gpumem.AllocatorConfig{}, workerCount, func(pool *gpumem.Allocator, streams []*gpumem.Stream) (err error) {
		var live liveBytes
		workers := make([]*worker, len(streams))
		for i, s := range streams {
			workers[i] = &worker{pool: pool, s: s, layer: layer, live: &live, mark: byte(1 + i)}
			defer workers[i].unpin() //nolint:errcheck // as for a deferred Free
			if err := workers[i].pin(); err != nil {
				return err
			}
		}
		a, err = t.dispatch(workers)
		a.PeakLive = int(live.peak.Load())
		return err
	})
	a.PeakReserved = peak
	return a, err
}

// dispatch lets requests in by their order rather than through a semaphore, whose fairness would decide how often the
// stream changes, and differs between languages.
func (t traffic) dispatch(workers []*worker) (answer, error) {
	tickets, times := make([]chan struct{}, len(workers)), make([][]float64, len(t.requests))
	for i := range tickets {
		tickets[i] = make(chan struct{}, mostInFlight)
	}
	for i, request := range t.requests {
		times[i] = make([]float64, 0, len(request))
	}
	var admitted atomic.Int64
	admit := func() {
		if i := int(admitted.Add(1)) - 1; i < len(t.requests) {
			tickets[i%len(workers)] <- struct{}{}
		}
	}
	var start float64
	var group errgroup.Group
	for first, w := range workers {
		group.Go(func() (err error) {
			for i := first; i < len(t.requests); i += len(workers) {
				<-tickets[first]
				if i == t.warmUp {
					start = clock()
				}
				if err == nil { // After a failure the tickets must still go round.
					times[i], err = w.serve(t.requests[i], times[i])
				}
				admit()
			}
			return err
		})
	}
	for range mostInFlight {
		admit()
	}
	err := group.Wait()
	return answer{Elapsed: clock() - start, Nanoseconds: slices.Concat(times[t.warmUp:]...)}, err
}
