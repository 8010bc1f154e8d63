package model

import (
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// A pool's size, its records and the work of its calls follow what is live now, not what has been.

var demandPools = []variant{paged, chunked, pinned, {name: "host", config: config{Kind: gpumem.Host}}}

// eachSize is each, for blocks that a stream caches and blocks that all streams share.
func eachSize(t *testing.T, list []variant, test func(r *pooled, size int)) {
	t.Helper()
	for name, size := range map[string]int{"small": 256 * kib, "large": page} {
		t.Run(name, func(t *testing.T) { each(t, list, func(r *pooled) { test(r, size) }) })
	}
}

// batch allocates total bytes in blocks of size, and writes value to the start of each.
func (r *pooled) batch(s *gpumem.Stream, total, size int, value byte) (blocks []gpumem.Buffer) {
	r.Helper()
	for range total / size {
		b := r.alloc(s, size)
		r.OK(r.View(b, 0, kib).Fill(s, value))
		blocks = append(blocks, b)
	}
	return blocks
}

func (r *pooled) expectBatch(s *gpumem.Stream, blocks []gpumem.Buffer, value byte) {
	r.Helper()
	for _, b := range blocks {
		r.expect(s, r.View(b, 0, kib), value)
	}
}

func (r *pooled) expectPeak(most int) {
	r.Helper()
	if stats := r.pool.Stats(); stats.PeakReserved > most || stats.Waits != 0 {
		r.Errorf("want a peak of at most %d and no waits, got %d and %d", most, stats.PeakReserved, stats.Waits)
	}
}

func (r *pooled) recorded(s *gpumem.Stream) *gpumem.Event {
	r.Helper()
	e, err := r.Dev.NewEvent()
	r.OK(err)
	r.OK(s.Record(e))
	return e
}

// finishUnseen waits for a stream in a way from which the pool learns nothing.
func (r *pooled) finishUnseen(s *gpumem.Stream) {
	r.Helper()
	e := r.recorded(s)
	e.Handle()
	r.OK(e.Sync(r.Ctx), e.Close())
}

// drain waits for a stream that may have closed.
func (r *pooled) drain(s *gpumem.Stream) {
	r.Helper()
	r.OK((*core.Stream)(s).Timeline().Now().Await(r.Ctx))
}

func TestStreamsThatTakeTurnsShareTheirMemory(t *testing.T) {
	const live, streams = 8 * mib, 8
	for _, perRequest := range []bool{false, true} {
		t.Run(fmt.Sprint("stream-per-request=", perRequest), func(t *testing.T) {
			eachSize(t, demandPools, func(r *pooled, size int) {
				var workers [streams]*gpumem.Stream
				for turn := range byte(3 * streams) {
					if workers[turn%streams] == nil || perRequest {
						workers[turn%streams] = r.NewStream()
					}
					s := workers[turn%streams]
					blocks := r.batch(s, live, size, turn)
					if turn%3 == 0 {
						r.expectBatch(s, blocks, turn)
					}
					r.Free(blocks...)
					if turn%3 == 1 {
						r.Sync(s)
					} else {
						r.finishUnseen(s)
					}
					if perRequest {
						r.OK(s.Close())
						r.drain(s)
					}
				}
				r.expectPeak(live + page)
			})
		})
	}
}

func TestLittleUnfinishedWorkDoesNotKeepAStreamsWholeCache(t *testing.T) {
	const live = 16 * mib
	r := newPooled(t, paged)
	a, b, seen := r.NewStream(), r.NewStream(), r.witness(kib)
	cached := r.batch(a, live, 256*kib, 1)
	r.Own(cached[len(cached)-1], nil) // It keeps the others from the end of the heap, where the pool grows.
	r.Free(cached[:len(cached)-1]...)
	r.Sync(a)
	resume := r.Stall(a)
	last := r.filled(a, kib, 2)
	r.OK(seen.CopyFrom(a, last))
	r.Free(last)

	blocks := r.batch(b, live, 256*kib, 3)
	r.Sync(b)
	resume()
	r.expect(a, seen, 2)
	r.expectBatch(b, blocks, 3)
	r.expectPeak(live + 2*page)
	r.Free(blocks...)
}

func TestClosedStreamsLeaveNoMemoryBehind(t *testing.T) {
	const live = 4 * mib
	eachSize(t, demandPools, func(r *pooled, size int) {
		var crowd []*gpumem.Stream
		for range 100 {
			s := r.NewStream()
			r.Free(r.alloc(s, kib))
			crowd = append(crowd, s)
		}
		for _, s := range crowd {
			r.OK(s.Close())
		}
		r.trimAll()
		for i := range byte(20) {
			s := r.NewStream()
			blocks := r.batch(s, live, size, i)
			r.expectBatch(s, blocks[:1], i)
			r.Free(blocks...)
			r.OK(s.Close())
		}
		if stats := r.pool.Stats(); stats.Reserved > live+page {
			r.Errorf("%d bytes were live at once: %v", live, stats)
		}
	})
}

func goHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc) //nolint:gosec // It fits.
}

func TestClosedStreamsLeaveNoRecordsBehind(t *testing.T) {
	const together = 500
	each(t, []variant{paged, pinned}, func(r *pooled) {
		streams := scaled(10_000)
		if !r.OnHost() {
			streams = 2 * together
		}
		common := r.alloc(r.NewStream(), kib)
		before := goHeap()
		for range streams / together {
			var crowd []*gpumem.Stream
			for range together {
				s := r.NewStream()
				b := r.alloc(s, kib)
				r.OK(b.CopyFrom(s, common))
				r.Free(b)
				crowd = append(crowd, s)
			}
			for _, s := range crowd {
				r.OK(s.Close())
			}
			for _, s := range crowd {
				r.drain(s)
			}
		}
		_, err := r.pool.Trim(r.Ctx, 0)
		r.OK(err)
		if grown := goHeap() - before; grown > 2*mib {
			r.Errorf("%d closed streams keep %d bytes of Go's heap", streams, grown)
		}
		r.Free(common)
	})
}

func TestStreamsThatEachLeaveABufferShareTheirRecords(t *testing.T) {
	r := newPooled(t, paged)
	const streams = 2000
	left := make([]gpumem.Buffer, streams)
	before := goHeap()
	for i := range left {
		s := r.NewStream()
		left[i] = r.filled(s, kib, byte(i))
		r.Sync(s)
		r.OK(s.Close())
	}
	if grown := goHeap() - before; grown > streams*2*kib {
		t.Errorf("each buffer keeps %d bytes of Go's heap", grown/streams)
	}
	r.expectPeak(streams*kib + page)
	s := r.NewStream()
	for i := 0; i < streams; i += 37 {
		r.expect(s, left[i], byte(i))
	}
	r.Free(left...)
	r.trimAll()
}

func TestOutgrownChunksGoBack(t *testing.T) {
	const first, last, step = 8 * mib, 16 * mib, mib
	ways := map[string]func(*pooled, *gpumem.Stream, gpumem.Buffer, int) gpumem.Buffer{
		"resize": func(r *pooled, s *gpumem.Stream, b gpumem.Buffer, size int) gpumem.Buffer {
			b, err := b.Resize(s, size)
			r.OK(err)
			return b
		},
		"free-and-alloc": func(r *pooled, s *gpumem.Stream, b gpumem.Buffer, size int) gpumem.Buffer {
			r.Free(b)
			return r.batch(s, size, size, 1)[0]
		},
	}
	for name, grow := range ways {
		t.Run(name, func(t *testing.T) {
			each(t, append([]variant{noVirtual}, demandPools[1:]...), func(r *pooled) {
				s := r.NewStream()
				b := r.batch(s, first, first, 1)[0]
				for size := first + step; size <= last; size += step {
					r.finishUnseen(s)
					b = grow(r, s, b, size)
				}
				r.expect(s, r.View(b, 0, kib), 1)
				// Chunks go back in the background.
				testkit.Eventually(r, "the outgrown chunks have gone", func() bool { return r.pool.Stats().Reserved <= 2*last+2*page })
				r.Free(b)
			})
		})
	}
}

func TestResizeLoopDoesNotRunAheadOfItsCopies(t *testing.T) {
	const first, last = 32 * mib, 64 * mib
	r := newPooled(t, variant{config: config{Kind: gpumem.Host}})
	s := r.NewStream()
	b := r.filled(s, first, 1)
	for size := first + 2*mib; size <= last; size += 2 * mib {
		var err error
		b, err = b.Resize(s, size)
		r.OK(err)
	}
	r.expect(s, r.View(b, first-kib, kib), 1)
	// It is twice the buffer unless a busy machine makes a copy late. All the sizes together are thirteen times.
	if peak := r.pool.Stats().PeakReserved; peak > 6*last {
		t.Errorf("the peak was %d MiB", peak/mib)
	}
	r.Free(b)
}

// crowd makes streams that are stalled, each with a freed block that its work has still to write.
func (r *pooled) crowd(streams, size int) {
	r.Helper()
	if !r.OnHost() {
		r.Skip("a GPU has too few queues for so many stalled streams")
	}
	for range streams {
		s := r.NewStream()
		r.Stall(s)
		r.Free(r.batch(s, size, size, 1)...)
	}
}

func TestFreeAndAllocLoopDoesNotRunAheadOfItsStream(t *testing.T) {
	const first, last = 32 * mib, 64 * mib
	each(t, demandPools[1:], func(r *pooled) {
		s := r.NewStream()
		for size := first; size <= last; size += 2 * mib {
			r.OK(s.Run(func([][]byte) error { time.Sleep(2 * time.Millisecond); return nil }))
			r.Free(r.batch(s, size, size, 1)...)
		}
		// It is twice the buffer unless a busy machine makes the work late. All the sizes together are thirteen times.
		if peak := r.pool.Stats().PeakReserved; peak > 6*last && r.OnHost() {
			r.Errorf("the peak was %d MiB", peak/mib)
		}
	})
}

func TestDriverCallsDoNotGrowWithBusyStreams(t *testing.T) {
	for name, size := range map[string]int{"small": 32 * kib, "large": mib + 4*kib} {
		t.Run(name, func(t *testing.T) {
			each(t, []variant{paged, chunked, pinned}, func(r *pooled) {
				s := r.NewStream()
				calls := func(work func()) int {
					before := r.drv.Calls()
					work()
					return r.drv.Calls() - before
				}
				rounds := func() {
					for range 50 {
						r.Free(r.batch(s, size, size, 2)...)
						r.Sync(s)
					}
				}
				rounds()
				alone := calls(rounds)
				r.crowd(128, size)
				rounds()
				// A request may ask about nine of the streams, with up to three calls each.
				if beside := calls(rounds); beside > alone+50*9*3 {
					r.Errorf("50 warm rounds take %d driver calls alone, and %d beside busy streams", alone, beside)
				}
				var cold gpumem.Buffer
				if got := calls(func() { cold = r.alloc(s, 130*mib) }); got > 400 {
					r.Errorf("growing takes %d driver calls", got)
				}
				r.Free(cold)
			})
		})
	}
}

func TestDriverCallsDoNotGrowWithPendingFrees(t *testing.T) {
	test := func(options ...gpumem.AllocOption) func(*pooled) {
		return func(r *pooled) {
			if !r.OnHost() {
				r.Skip("on a GPU, so much work would fill a stalled stream's queue")
			}
			s, stalled := r.NewStream(), r.NewStream()
			r.Stall(stalled)
			var calls [8]int
			for i := range calls {
				before := r.drv.Calls()
				for range 64 {
					b, err := r.pool.Alloc(s, kib, options...)
					r.OK(err)
					r.On(stalled).Ptr(b)
					r.Free(b)
				}
				calls[i] = r.drv.Calls() - before
			}
			if slices.Max(calls[:]) > 64*40 {
				r.Errorf("the driver calls of each 64 allocations: %v", calls)
			}
		}
	}
	each(t, []variant{paged, pinned, direct}, test())
	t.Run("max-size", func(t *testing.T) { test(gpumem.WithMaxSize(page))(newPooled(t, paged)) })
}
