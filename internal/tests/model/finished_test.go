package model

import (
	"runtime"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// Memory whose work has been seen to finish serves any stream, whatever its own stream does next. No other memory does.

const tightLimit = 8 * mib

// tight is pools that one batch of tightLimit bytes fills, and that soon give up waiting.
func tight() (list []variant) {
	for _, v := range demandPools {
		v.Limit, v.MaxWait = tightLimit, 5*time.Millisecond
		list = append(list, v)
	}
	return list
}

func (r *pooled) expectRefusal(s *gpumem.Stream, size int) {
	r.Helper()
	if oom := r.outOfMemory(s, size); oom.Pending == 0 {
		r.Errorf("nothing is pending: %v", oom)
	}
}

// expectAllServes fills the pool on s, with no wait.
func (r *pooled) expectAllServes(s *gpumem.Stream, total, size int) {
	r.Helper()
	waits := r.pool.Stats().Waits
	blocks := r.batch(s, total, size, 9)
	r.expectBatch(s, blocks, 9)
	r.Free(blocks...)
	if r.pool.Stats().Waits != waits {
		r.Error("a request waited")
	}
}

// sightings are the ways to see that the work before an event has finished, while later work on its stream is stalled.
var sightings = map[string]func(*pooled, *gpumem.Event){
	"event-sync": func(r *pooled, e *gpumem.Event) { r.OK(e.Sync(r.Ctx)) },
	"event-done": func(r *pooled, e *gpumem.Event) {
		for done := false; !done; runtime.Gosched() {
			var err error
			done, err = e.Done()
			r.OK(err, r.Ctx.Err())
		}
	},
	"wait-and-sync": func(r *pooled, e *gpumem.Event) {
		s := r.NewStream()
		r.OK(s.Wait(e))
		r.Sync(s)
	},
	"two-waits": func(r *pooled, e *gpumem.Event) {
		first, second := r.NewStream(), r.NewStream()
		r.OK(first.Wait(e))
		r.OK(second.Wait(r.recorded(first)))
		r.OK(r.recorded(second).Sync(r.Ctx))
	},
}

func TestSyncedMemoryServesWhileItsStreamIsStalled(t *testing.T) {
	orders := map[string]func(r *pooled, a *gpumem.Stream, blocks []gpumem.Buffer){
		"sync-free-stall": func(r *pooled, a *gpumem.Stream, blocks []gpumem.Buffer) { r.Sync(a); r.Free(blocks...); r.Stall(a) },
		"free-sync-stall": func(r *pooled, a *gpumem.Stream, blocks []gpumem.Buffer) { r.Free(blocks...); r.Sync(a); r.Stall(a) },
		"sync-stall-free": func(r *pooled, a *gpumem.Stream, blocks []gpumem.Buffer) { r.Sync(a); r.Stall(a); r.Free(blocks...) },
		"sync-stall-close": func(r *pooled, a *gpumem.Stream, blocks []gpumem.Buffer) {
			r.Sync(a)
			r.Stall(a)
			r.OK(a.Close())
			r.Free(blocks...)
		},
	}
	for name, order := range orders {
		t.Run(name, func(t *testing.T) {
			eachSize(t, tight(), func(r *pooled, size int) {
				a, b := r.NewStream(), r.NewStream()
				order(r, a, r.batch(a, tightLimit, size, 1))
				r.expectAllServes(b, tightLimit, size)
				waited, err := r.pool.AllocWait(r.Ctx, b, size)
				r.OK(err)
				r.Free(waited)
				// A GPU gives a chunk back only when all its streams are idle.
				if r.OnHost() || r.pool.ChunkSize() == 0 && r.pool.Stats().Kind == gpumem.GPU {
					r.trimAll()
				}
			})
		})
	}
}

func TestMemoryBeforeAnEventServesWhileItsStreamIsStalled(t *testing.T) {
	for name, see := range sightings {
		t.Run(name, func(t *testing.T) {
			eachSize(t, tight(), func(r *pooled, size int) {
				a, b := r.NewStream(), r.NewStream()
				blocks := r.batch(a, tightLimit, size, 1)
				e := r.recorded(a)
				r.Stall(a)
				r.Free(blocks[:len(blocks)/2]...)
				see(r, e)
				r.Free(blocks[len(blocks)/2:]...)
				r.expectAllServes(b, tightLimit, size)
			})
		})
	}
}

// The later block is freed first, and so is ahead of the earlier one among the frees that wait for the stream.
func TestFinishedBlockDoesNotQueueBehindAnUnfinishedOne(t *testing.T) {
	eachSize(t, tight(), func(r *pooled, size int) {
		own, user := r.NewStream(), r.NewStream()
		blocks := r.batch(own, tightLimit, size, 1)
		r.Sync(own)
		early, late := blocks[0], blocks[len(blocks)-1]
		r.OK(early.Fill(user, 2))
		e := r.recorded(user)
		resume := r.Stall(user)
		r.OK(late.Fill(user, 3))
		r.Free(late, early)
		r.OK(e.Sync(r.Ctx))

		next := r.filled(own, size, 4)
		r.expectRefusal(own, size)
		resume()
		r.Sync(user)
		r.expect(own, next, 4)
		r.Free(next)
		r.Free(blocks[1 : len(blocks)-1]...)
	})
}

// refusedUntilResumed checks that none of a full pool serves b while a is stalled, and that all of it does afterwards.
func (r *pooled) refusedUntilResumed(a, b *gpumem.Stream, size int, resume func()) {
	r.Helper()
	r.expectRefusal(b, size)
	resume()
	r.drain(a)
	r.expectAllServes(b, tightLimit, size)
}

func TestEventsShowNoMoreThanTheyCover(t *testing.T) {
	// Each case stalls a, and calls use to queue work behind that.
	cases := map[string]func(r *pooled, a *gpumem.Stream, use func()){
		"work-after-the-event": func(r *pooled, a *gpumem.Stream, use func()) {
			e := r.recorded(a)
			use()
			r.OK(e.Sync(r.Ctx))
		},
		"recorded-again-elsewhere": func(r *pooled, a *gpumem.Stream, use func()) {
			use()
			e := r.recorded(a)
			r.OK(r.NewStream().Record(e), e.Sync(r.Ctx))
		},
		"recorded-again-after-a-wait": func(r *pooled, a *gpumem.Stream, use func()) {
			e, s := r.recorded(a), r.NewStream()
			r.OK(s.Wait(e))
			use()
			r.OK(a.Record(e))
			r.Sync(s)
		},
		"wait-after-the-waiters-event": func(r *pooled, a *gpumem.Stream, use func()) {
			use()
			s := r.NewStream()
			before := r.recorded(s)
			r.OK(s.Wait(r.recorded(a)), before.Sync(r.Ctx))
		},
		"recorded-through-its-handle": func(r *pooled, a *gpumem.Stream, use func()) {
			use()
			e, s := r.recorded(a), r.NewStream()
			r.OK((*core.Device)(r.Dev).Driver().Record(driver.Event(e.Handle()), driver.Stream(s.Handle())))
			r.OK(e.Sync(r.Ctx), s.Wait(e))
			r.Sync(s)
		},
	}
	for name, mislead := range cases {
		t.Run(name, func(t *testing.T) {
			eachSize(t, tight()[:3], func(r *pooled, size int) {
				a, b := r.NewStream(), r.NewStream()
				blocks := r.batch(a, tightLimit, size, 1)
				var resume func()
				mislead(r, a, func() {
					resume = r.Stall(a)
					for _, block := range blocks {
						r.OK(r.View(block, 0, kib).Fill(a, 2))
					}
					r.Free(blocks...)
				})
				r.refusedUntilResumed(a, b, size, resume)
			})
		})
	}
}

func TestAddressCountsAsInUseUntilItsFree(t *testing.T) {
	eachSize(t, tight(), func(r *pooled, size int) {
		a, b := r.NewStream(), r.NewStream()
		addressed := func() []gpumem.Buffer {
			blocks := r.batch(a, tightLimit, size, 1)
			for _, block := range blocks {
				r.On(a).Ptr(block)
			}
			r.Sync(a)
			return blocks
		}
		blocks := addressed()
		resume := r.Stall(a) // This stands for another library's work.
		r.Free(blocks...)
		r.refusedUntilResumed(a, b, size, resume)

		r.Free(addressed()...)
		r.Sync(a)
		r.Stall(a)
		r.expectAllServes(b, tightLimit, size)
	})
}

// The host device runs no kernels of the user's, so this makes the calls that a launch makes.
func TestArgumentCountsAsInUseUntilTheLastKernel(t *testing.T) {
	eachSize(t, tight()[:3], func(r *pooled, size int) {
		a, b := r.NewStream(), r.NewStream()
		launch := func(arguments ...gpumem.Buffer) {
			s := (*core.Stream)(a)
			for _, argument := range arguments {
				ref, err := core.Handle(argument).Buffer().AcquireArgument(s)
				r.OK(err)
				defer ref.Release() //nolint:gocritic // Each lasts until the kernel is queued.
			}
			s.NoteKernel()
		}
		blocks := r.batch(a, tightLimit, size, 1)
		launch(blocks...)
		r.Sync(a)
		resume := r.Stall(a)
		launch() // It may follow an address that the first kernel has stored.
		r.Free(blocks...)
		r.refusedUntilResumed(a, b, size, resume)

		blocks = r.batch(a, tightLimit, size, 1)
		launch(blocks...)
		r.Sync(a)
		r.Stall(a)
		r.Free(blocks...)
		r.expectAllServes(b, tightLimit, size)
	})
}

// A kernel builds a table of addresses, say, and another library's batched call then follows them.
func TestArgumentCountsAsInUseForAnotherLibrarysKernels(t *testing.T) {
	eachSize(t, tight()[:3], func(r *pooled, size int) {
		a, b := r.NewStream(), r.NewStream()
		blocks := r.batch(a, tightLimit, size, 1)
		for _, block := range blocks {
			ref, err := core.Handle(block).Buffer().AcquireArgument((*core.Stream)(a))
			r.OK(err)
			ref.Release()
		}
		r.Sync(a)
		a.Handle()
		resume := r.Stall(a) // This stands for the library's kernel.
		r.Free(blocks...)
		r.refusedUntilResumed(a, b, size, resume)
	})
}

func TestBytesCountAsInUseUntilTheLastRun(t *testing.T) {
	eachSize(t, tight()[2:], func(r *pooled, size int) {
		a, b := r.NewStream(), r.NewStream()
		opened := func() []gpumem.Buffer {
			blocks := r.batch(a, tightLimit, size, 1)
			for _, block := range blocks {
				_, err := block.Bytes()
				r.OK(err)
			}
			r.Sync(a)
			return blocks
		}
		blocks := opened()
		resume := r.Stall(a) // This stands for a function that holds the slices.
		r.Free(blocks...)
		r.refusedUntilResumed(a, b, size, resume)

		blocks, busy := opened(), r.NewStream()
		r.Stall(busy)
		r.OK(a.Wait(r.recorded(busy)))
		r.Free(blocks...)
		r.expectAllServes(b, tightLimit, size)
	})
}

func TestUnfinishedFreesFarApartLeaveTheMemoryBetweenThem(t *testing.T) {
	const size, limit = 256 * kib, 8 * page
	r := newPooled(t, variant{name: paged.name, config: config{Limit: limit, MaxWait: 5 * time.Millisecond}})
	a, b, seen := r.NewStream(), r.NewStream(), r.witness(2*kib)
	blocks := r.batch(a, limit, size, 1)
	r.Sync(a)
	resume := r.Stall(a)
	r.OK(r.View(seen, 0, kib).CopyFrom(a, r.View(blocks[0], 0, kib)))
	r.OK(r.View(seen, kib, kib).CopyFrom(a, r.View(blocks[len(blocks)-1], 0, kib)))
	r.Free(blocks...)

	r.expectAllServes(b, limit-2*page, size)
	r.expectAllServes(b, limit-2*page, limit-2*page)
	resume()
	r.expect(a, seen, 1)
}

func TestFreedAddressDoesNotWaitForALaterStall(t *testing.T) {
	stalls := map[string]func(*pooled, *gpumem.Stream){
		"run": func(r *pooled, a *gpumem.Stream) { r.Stall(a) },
		"wait": func(r *pooled, a *gpumem.Stream) {
			busy := r.NewStream()
			r.Stall(busy)
			r.OK(a.Wait(r.recorded(busy)))
		},
	}
	patient := tight()[:2]
	for i := range patient {
		patient[i].MaxWait = 0
	}
	for name, stall := range stalls {
		t.Run(name, func(t *testing.T) {
			eachSize(t, patient, func(r *pooled, size int) {
				a, b := r.NewStream(), r.NewStream()
				blocks := r.batch(a, tightLimit, size, 1)
				for _, block := range blocks {
					r.On(a).Ptr(block)
				}
				r.Sync(a)
				r.Free(blocks...)
				stall(r, a)
				r.Free(r.batch(b, tightLimit, size, 2)...)
			})
		})
	}
}
