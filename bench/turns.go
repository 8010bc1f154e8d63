package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

func init() { register("turns", benchTurns, torchDefault, torchExpandable, driverAsync) }

const (
	turnsWarmUp, turnsTimed = 32, 2000 // requests
	// turnsBudget ends a side's timed requests early, since one that remaps for each would take many seconds.
	turnsBudget = 750 * time.Millisecond
)

// turns is requests that run one at a time, each on the next stream: allocate, fill, free and wait.
// peer/turns.h is the peers' side.
type turns struct {
	requests []op // only their sizes count
	streams  int  // 0 is a new stream for each request
	limit    int
}

func benchTurns(b *bench) error {
	random, least := rand.New(rand.NewPCG(1, 2)), int64(b.scaled(256*bytesize.MiB))
	requests := make([]op, turnsWarmUp+b.scaled(turnsTimed))
	for i := range requests {
		requests[i].Size = least + random.Int64N(least+1)
	}
	limit := bytesize.RoundUp(b.scaled(bytesize.GiB), 16*bytesize.MiB)
	under := ", limit " + bytesize.Format(limit)
	b.compareTurns("Turns of 16 streams", turns{requests, 16, 0})
	b.compareTurns("Turns of 16 streams"+under, turns{requests, 16, limit})
	b.compareTurns("Turns of new streams", turns{requests, 0, 0})
	b.compareTurns("Turns of new streams"+under, turns{requests, 0, limit})
	return nil
}

func (b *bench) compareTurns(name string, t turns) {
	ours := b.serveTurns(t)
	b.add(within(name+": peak reserved", 1.1, ours.peakReserved, ours.peakLive))

	// The driver's default pool takes no limit, which can only help its time.
	driver, who := b.peers[driverAsync], driverAsync.name
	if t.limit > 0 {
		who += " with no limit"
	}
	b.addServed(name, ours, driver.serveTurns(who, turns{t.requests, t.streams, 0}), 0, 2, 0)
	for _, spec := range []peerSpec{torchDefault, torchExpandable} {
		b.addServed(name, ours, b.peers[spec].serveTurns(spec.name, t), 0, 0, 0)
	}
}

func (p *peer) serveTurns(who string, t turns) served {
	a, err := p.ask("turns", t.streams, t.limit, turnsWarmUp, int(turnsBudget), t.requests)
	return newServed(who, a, err)
}

func (b *bench) serveTurns(t turns) served {
	var a answer
	peak, err := b.withPool(gpumem.AllocatorConfig{Limit: t.limit}, t.streams, func(pool *gpumem.Allocator, streams []*gpumem.Stream) error {
		var start float64
		for i, request := range t.requests {
			if i == turnsWarmUp {
				start = clock()
			} else if i > turnsWarmUp && clock()-start > float64(turnsBudget) {
				break
			}
			var s *gpumem.Stream
			if t.streams > 0 {
				s = streams[i%t.streams]
			}
			elapsed, err := serveTurn(pool, s, int(request.Size))
			if err != nil {
				return err
			}
			if i >= turnsWarmUp {
				a.Nanoseconds = append(a.Nanoseconds, elapsed)
			}
			a.PeakLive = max(a.PeakLive, int(request.Size))
		}
		return nil
	})
	a.PeakReserved = peak
	return newServed(us, a, err)
}

// serveTurn returns the time of the allocation. If s is nil, the request has a stream of its own.
func serveTurn(pool *gpumem.Allocator, s *gpumem.Stream, size int) (elapsed float64, err error) {
	if s == nil {
		if s, err = pool.Device().NewStream(); err != nil {
			return 0, err
		}
		defer func() { err = errors.Join(err, s.Close()) }()
	}
	start := clock()
	buffer, err := pool.Alloc(s, size)
	elapsed = clock() - start
	if err != nil {
		return 0, err
	}
	return elapsed, errors.Join(buffer.Fill(s, 1), buffer.Free(), s.Sync(context.Background()))
}
