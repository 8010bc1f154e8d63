package main

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/measure"
)

// op allocates a block into a slot, or frees the one that is there. Peers read it byte for byte.
type op struct {
	Size         int64
	Slot, Stream uint32
}

// free is the Size of an op that frees.
const free = -1

// workload is drawn up before any timing, and the same one goes to us and to each peer. A pass runs its three lists
// and leaves nothing live.
type workload struct {
	setup, timed, teardown []op
	slots, streams         int
	steps                  int    // what the time of a pass is divided by
	unit                   string // the time of one step

	limit   int           // on the bytes reserved; 0 is none
	budget  time.Duration // no further pass starts once the warm ones have taken this long; 0 is no bound
	takePtr bool          // our side calls Ptr on each new buffer
}

// churn keeps a number of blocks live, and replaces a random one at each step.
func churn(live, pairs int, seed uint64) *workload {
	random := rand.New(rand.NewPCG(seed, uint64(live)))
	size := func() int64 { return 256<<random.IntN(13) + random.Int64N(4096) }
	w := &workload{slots: live, streams: 1, steps: pairs, unit: "ns/pair"}
	for slot := range uint32(live) {
		w.setup = append(w.setup, op{Size: size(), Slot: slot})
		w.teardown = append(w.teardown, op{Size: free, Slot: slot})
	}
	for range pairs {
		slot := random.Uint32N(uint32(live))
		w.timed = append(w.timed, op{Size: free, Slot: slot}, op{Size: size(), Slot: slot})
	}
	return w
}

// asEngine is w as an engine would run it. Taking each address puts our frees in stream order, as the peers' are.
// A pass can take seconds here, so a slow side makes fewer.
func (w workload) asEngine() *workload {
	w.takePtr, w.budget = true, 200*time.Millisecond
	return &w
}

// result is how one allocator did on a workload.
type result struct {
	time, peakReserved figure
	pageMoves          float64 // in a warm pass, on our side only
}

// result takes the median of the warm passes: all but the first.
func (w *workload) result(who string, a answer, err error) result {
	if err != nil {
		return result{time: failed(who, err), peakReserved: failed(who, err)}
	}
	return result{
		time:         figure{Who: who, Value: median(a.Nanoseconds[1:]) / float64(w.steps), Unit: w.unit},
		peakReserved: mebibytes(who, a.PeakReserved),
	}
}

// medianByRatio takes pairs of measurements that ran one right after the other, and picks the pair with the median
// ratio. The machine's changes of pace then fall on both figures.
func medianByRatio[T any](turns [][2]T, value func(T) float64) [2]T {
	// Multiplied out, because a side that failed has the value 0.
	slices.SortFunc(turns, func(x, y [2]T) int { return cmp.Compare(value(x[0])*value(y[1]), value(y[0])*value(x[1])) })
	return turns[len(turns)/2]
}

// medianTurn is medianByRatio for the times of whole passes.
func (w *workload) medianTurn(first, second string, turns [][2]float64) (figure, figure) {
	middle := medianByRatio(turns, func(nanoseconds float64) float64 { return nanoseconds })
	return figure{Who: first, Value: middle[0] / float64(w.steps), Unit: w.unit},
		figure{Who: second, Value: middle[1] / float64(w.steps), Unit: w.unit}
}

var median = measure.Median

// A meter reads something that only grows, such as the time or a count.
type meter func() float64

var started = time.Now()

func clock() float64 { return float64(time.Since(started)) }

// player runs a workload through the public API.
type player struct {
	*workload
	allocator *gpumem.Allocator
	queues    []*gpumem.Stream
	blocks    []gpumem.Buffer
}

// slotMargin is the unused slots on each side of a player's own, so that no two players write to one cache line.
const slotMargin = 16

// withPlayers gives use a player for each workload. They have their own streams and share one new GPU pool,
// which has the first workload's limit.
func withPlayers(dev *gpumem.Device, workloads []*workload, use func([]*player) error) (err error) {
	var streams []*gpumem.Stream
	allocator, err := dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", Kind: gpumem.GPU, Limit: workloads[0].limit})
	if err != nil {
		return err
	}
	defer func() {
		err = errors.Join(err, allocator.Close())
		for _, s := range streams {
			err = errors.Join(err, s.Close())
		}
	}()
	var players []*player
	for _, w := range workloads {
		for range w.streams {
			s, err := dev.NewStream()
			if err != nil {
				return err
			}
			streams = append(streams, s)
		}
		blocks := make([]gpumem.Buffer, w.slots+2*slotMargin)[slotMargin:]
		players = append(players, &player{w, allocator, streams[len(streams)-w.streams:], blocks})
	}
	return use(players)
}

func (p *player) run(ops []op) (err error) {
	if p.takePtr {
		return p.runWithPtr(ops)
	}
	allocator, queues, blocks := p.allocator, p.queues, p.blocks
	for _, o := range ops {
		if o.Size == free {
			err = blocks[o.Slot].Free()
		} else {
			blocks[o.Slot], err = allocator.Alloc(queues[o.Stream], int(o.Size))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// runWithPtr is a loop of its own so that run's stays the same as a baseline build's.
func (p *player) runWithPtr(ops []op) (err error) {
	allocator, queues, blocks := p.allocator, p.queues, p.blocks
	for _, o := range ops {
		if o.Size == free {
			err = blocks[o.Slot].Free()
		} else if blocks[o.Slot], err = allocator.Alloc(queues[o.Stream], int(o.Size)); err == nil {
			_, err = blocks[o.Slot].Ptr(queues[o.Stream])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// finish ends a pass.
func (p *player) finish() error {
	err := p.run(p.teardown)
	for _, s := range p.queues {
		err = errors.Join(err, s.Sync(context.Background()))
	}
	return err
}

// pass reports how far the meter moved during the timed operations.
func (p *player) pass(read meter) (float64, error) {
	if err := p.run(p.setup); err != nil {
		return 0, err
	}
	before := read()
	if err := p.run(p.timed); err != nil {
		return 0, err
	}
	moved := read() - before
	return moved, p.finish()
}

// meterPasses makes a cold pass and then warm ones on a new pool, and returns a sample for each.
func meterPasses(dev *gpumem.Device, w *workload, warm int, read meter) (samples []float64, err error) {
	err = withPlayers(dev, []*workload{w}, func(players []*player) (err error) {
		samples, err = repeat(1+warm, func() (float64, error) { return players[0].pass(read) })
		return err
	})
	return samples, err
}

// repeat takes n samples, and stops at the first error.
func repeat(n int, sample func() (float64, error)) (samples []float64, err error) {
	samples = make([]float64, n)
	for i := range samples {
		if samples[i], err = sample(); err != nil {
			return nil, err
		}
	}
	return samples, nil
}

// replay times a workload on our pool.
func (b *bench) replay(w *workload) result {
	var a answer
	var pageMoves float64
	err := withPlayers(b.dev, []*workload{w}, func(players []*player) error {
		p := players[0]
		cold, err := p.pass(clock)
		a.Nanoseconds = []float64{cold}
		before, warm := p.allocator.Stats(), 0.0
		for err == nil && len(a.Nanoseconds) <= b.Runs && (w.budget == 0 || warm < float64(w.budget)) {
			var elapsed float64
			elapsed, err = p.pass(clock)
			a.Nanoseconds, warm = append(a.Nanoseconds, elapsed), warm+elapsed
		}
		after := p.allocator.Stats()
		a.PeakReserved, pageMoves = after.PeakReserved, float64(after.PageMoves-before.PageMoves)/float64(len(a.Nanoseconds)-1)
		return err
	})
	r := w.result(us, a, err)
	r.pageMoves = pageMoves
	return r
}
