package model

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
)

// Each way in which memory passes between streams, while the stream that had it is stalled.

// doom frees blocks with a read and then a write of each still queued on s. The function that it returns checks what
// the reads saw, and the write would spoil the contents of a new owner.
func (r *pooled) doom(s *gpumem.Stream, seen gpumem.Buffer, value byte, blocks ...gpumem.Buffer) (check func()) {
	r.Helper()
	for i, b := range blocks {
		r.OK(r.View(seen, i*kib, kib).CopyFrom(s, r.View(b, 0, kib)))
		r.OK(b.Fill(s, 0xdd))
	}
	r.Free(blocks...)
	return func() {
		r.Helper()
		r.drain(s)
		r.expect(r.NewStream(), r.View(seen, 0, len(blocks)*kib), value)
	}
}

func (r *pooled) addresses(blocks []gpumem.Buffer) (all []uintptr) {
	for _, b := range blocks {
		all = append(all, r.Addr(b))
	}
	return all
}

func TestOthersPassAStalledStreamsBlocksBy(t *testing.T) {
	const total = 4 * mib
	for _, fate := range []string{"open", "closed", "closed-before-the-free"} {
		t.Run(fate, func(t *testing.T) {
			eachSize(t, demandPools[:3], func(r *pooled, size int) {
				a, other, seen := r.NewStream(), r.NewStream(), r.witness(64*kib)
				old := r.batch(a, total, size, 1)
				var keepers []gpumem.Buffer
				for _, b := range old {
					if fate == "closed-before-the-free" {
						keeper, err := b.Retain()
						r.OK(err)
						keepers = append(keepers, keeper)
					}
				}
				resume := r.Stall(a)
				check := r.doom(a, seen, 1, old...)
				if fate != "open" {
					r.OK(a.Close())
				}
				// A new stream takes over the records of a closed one.
				heir := r.NewStream()
				first := r.batch(heir, size, size, 2)
				r.Free(keepers...)
				first = append(first, r.batch(heir, total, size, 2)...)
				second := r.batch(other, total, size, 3)
				r.Sync(heir, other)

				resume()
				check()
				r.expectBatch(heir, first, 2)
				r.expectBatch(other, second, 3)
				peak := r.pool.Stats().PeakReserved
				r.expectAllServes(other, total, size)
				r.expectPeak(peak)
				r.Free(slices.Concat(first, second)...)
			})
		})
	}
}

func TestStalledStreamGetsBackWhatWasSetAsideForIt(t *testing.T) {
	eachSize(t, streamPools[:2], func(r *pooled, size int) {
		a, b, third, seen := r.NewStream(), r.NewStream(), r.NewStream(), r.witness(kib)
		old := r.batch(a, size, size, 1)
		addr := r.Addr(old[0])
		resume := r.Stall(a)
		check := r.doom(a, seen, 1, old...)
		others := r.filled(b, size, 2)
		r.Sync(b)

		again := r.alloc(a, size)
		if r.Addr(again) != addr {
			r.Errorf("got %#x after %#x", r.Addr(again), addr)
		}
		r.OK(again.Fill(third, 3))
		r.StillWaits(third)
		resume()
		check()
		r.expect(third, again, 3)
		r.expect(b, others, 2)
		r.Free(again, others)
	})
}

func TestOnlyTheFinishedBlocksOfAStalledStreamAreTaken(t *testing.T) {
	eachSize(t, tight()[:2], func(r *pooled, size int) {
		a, b, seen := r.NewStream(), r.NewStream(), r.witness(64*kib)
		blocks := r.batch(a, tightLimit, size, 1)
		r.Sync(a)
		resume := r.Stall(a)
		half := len(blocks) / 2
		unfinished := r.addresses(blocks[half:])
		check := r.doom(a, seen, 1, blocks[half:]...)
		r.Free(blocks[:half]...)

		taken := r.batch(b, tightLimit/2, size, 2)
		r.Sync(b)
		r.expectRefusal(b, size)
		if slices.ContainsFunc(r.addresses(taken), func(addr uintptr) bool { return slices.Contains(unfinished, addr) }) {
			r.Error("an unfinished block was taken")
		}
		resume()
		check()
		r.expectBatch(b, taken, 2)
		r.Free(taken...)
	})
}

func TestPagesFollowTheirStalledStreamToAnotherAddressAndBack(t *testing.T) {
	r := newPooled(t, tight()[0])
	a, b, third, seen := r.NewStream(), r.NewStream(), r.NewStream(), r.witness(8*kib)
	blocks := r.batch(a, tightLimit, page, 1)
	kept := []gpumem.Buffer{blocks[1], blocks[3]}
	resume := r.Stall(a)
	checks := []func(){r.doom(a, r.View(seen, 0, 2*kib), 1, blocks[0], blocks[2])}

	// The rest of the last page is free, but a's work at the page's old address can still touch it.
	joined := r.filled(a, page+mib+4*kib, 2)
	if r.pool.Stats().PageMoves == 0 {
		t.Error("no page moved")
	}
	_ = r.outOfMemory(b, 256*kib)
	checks = append(checks, r.doom(a, r.View(seen, 2*kib, kib), 2, joined))
	_ = r.outOfMemory(b, page)

	back := []gpumem.Buffer{r.alloc(a, page), r.alloc(a, page)}
	for i, block := range back {
		r.OK(block.Fill(third, byte(3+i)))
	}
	r.StillWaits(third)
	resume()
	for _, check := range checks {
		check()
	}
	for i, block := range back {
		r.expect(third, block, byte(3+i))
	}
	r.expectBatch(a, kept, 1)
	r.Free(slices.Concat(back, kept)...)
	r.Sync(a, third)
	r.expectAllServes(b, tightLimit, tightLimit)
	r.trimAll()
}

// Bursts of requests make the streams collide in the shared arena, after which they lease their large blocks too.
func TestStreamsSideBySideKeepTheirBytes(t *testing.T) {
	const workers = 6
	each(t, []variant{paged, paged.limited(workers * 3 * page), chunked}, func(r *pooled) {
		serve := func(s *gpumem.Stream, size int, value byte) error {
			for range 200 {
				b, err := r.pool.AllocWait(r.Ctx, s, size)
				if err = errors.Join(err, b.Free()); err != nil {
					return err
				}
			}
			b, err := r.pool.AllocWait(r.Ctx, s, size)
			if err != nil {
				return err
			}
			end, err := b.Slice(size-4*kib, 4*kib)
			// The last fill is left queued, and would spoil a new owner's bytes.
			return errors.Join(err, end.Fill(s, value), holds(r.Ctx, s, end, value),
				s.Run(func([][]byte) error { time.Sleep(200 * time.Microsecond); return nil }), b.Fill(s, 0xdd), b.Free())
		}
		var group sync.WaitGroup
		for worker := range workers {
			group.Go(func() {
				for life := range 4 {
					s, err := r.Dev.NewStream()
					for i := 0; i < scaled(12) && err == nil; i++ {
						err = serve(s, 256*kib*(1+(worker+life+5*i)%12), byte(worker))
					}
					if err = errors.Join(err, s.Close()); err != nil {
						r.Error(err)
						return
					}
				}
			})
		}
		group.Wait()
		r.trimAll()
	})
}

// The new owner has queued nothing, so only its block tells of the last owner's work.
func TestSleepWaitsForTheLastOwnerOfAnUnusedBuffer(t *testing.T) {
	eachSize(t, []variant{paged}, func(r *pooled, size int) {
		s, seen := r.NewStream(), r.witness(kib)
		old := r.batch(s, size, size, 1)
		resume := r.Stall(s)
		check := r.doom(s, seen, 1, old...)
		unused := r.alloc(s, size)
		r.OK(s.Close())
		r.Is(r.pool.Sleep(r.Within(50*time.Millisecond).Ctx), context.DeadlineExceeded)
		resume()
		check()
		r.Free(unused)
	})
}
