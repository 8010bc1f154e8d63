package model

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestEveryCallOfGrowSleepAndWakeMayFail(t *testing.T) {
	testdev.NeedLinux(t, "pools of pages")
	testdev.Sweep(t, func(dev *gpumem.Device) error {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		return lifeOfAModel(ctx, dev)
	})
}

func lifeOfAModel(ctx context.Context, dev *gpumem.Device) error {
	var (
		p              persistent
		pool           *gpumem.Allocator
		s              *gpumem.Stream
		weights, cache gpumem.Buffer
	)
	defer func() { _, _ = weights.Free(), cache.Free() }()
	mark := func(b gpumem.Buffer, offset int, value byte) error {
		view, err := b.Slice(offset, 4*kib)
		return errors.Join(err, view.Fill(s, value))
	}
	reserved := func(want int) func() error {
		return func() error {
			if stats := pool.Stats(); stats.Reserved != want {
				return fmt.Errorf("%v; want %d bytes reserved", stats, want)
			}
			return nil
		}
	}
	p.do(func() (err error) { pool, err = paged.limited(4 * page).open(dev); return err })
	p.do(func() (err error) { s, err = dev.NewStream(); return err })
	p.do(func() (err error) { weights, err = pool.AllocWait(ctx, s, 4*kib); return err })
	p.do(func() error { return weights.Fill(s, 1) })
	p.do(func() (err error) { cache, err = pool.AllocWait(ctx, s, 4*kib, gpumem.WithMaxSize(8*page)); return err })
	p.do(func() error { return cache.Fill(s, 2) })
	p.do(func() (err error) { cache, err = cache.Resize(s, 3*page); return err })
	p.do(func() error { return mark(cache, page, 3) })
	p.do(func() (err error) { cache, err = cache.Resize(s, 2*page); return err })
	p.do(func() error { return pool.Sleep(ctx) })
	p.do(reserved(0))
	p.do(func() error { return pool.Wake(ctx) })
	p.do(reserved(3 * page))
	p.do(func() error { return holdsAt(ctx, s, weights, 0, 1) })
	p.do(func() error { return holdsAt(ctx, s, cache, 0, 2) })
	p.do(func() error { return holdsAt(ctx, s, cache, page, 3) })
	p.do(weights.Free)
	p.do(cache.Free)
	p.do(pool.Close)
	if p.err != nil {
		return fmt.Errorf("one fault had a lasting effect: %v", p.err) //nolint:errorlint // The sweep must not excuse it.
	}
	return nil
}

// A fault that lasts also defeats the rollback, and the waits that tell when a copy has landed.
func TestLastingFaultsLoseNoData(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	b, grower := r.alloc(s, kib), r.growable(s, page, 0)
	sleep := func() error { return r.pool.Sleep(r.Ctx, gpumem.WithKeptCopy()) }
	wake := func() error { return r.pool.Wake(r.Ctx) }
	for i, c := range []struct {
		step    func() error
		waking  bool
		methods []string
	}{
		{sleep, false, []string{"Alloc"}},
		{sleep, false, []string{"Copy"}},
		{sleep, false, []string{"Unmap"}},
		{sleep, false, []string{"ReleasePage"}},
		{sleep, false, []string{"Copy", "Record"}},
		{sleep, false, []string{"Record"}},
		{wake, true, []string{"CreatePage"}},
		{wake, true, []string{"Map", "ReleasePage"}},
		{wake, true, []string{"Grant", "Unmap"}},
		{wake, true, []string{"Copy"}},
		{wake, true, []string{"Record"}},
	} {
		value := byte(i + 1)
		r.OK(errors.Join(b.Fill(s, value), grower.Fill(s, value)))
		if c.waking {
			r.OK(sleep())
		}
		// The first call that is the step's own comes after it has waited for the fills.
		begun := c.waking
		r.drv.FailWhen(func(method string) error {
			if begun = begun || method == "Alloc" || method == "NewStream"; begun && slices.Contains(c.methods, method) {
				return faulty.ErrInjected
			}
			return nil
		})
		err := c.step()
		if r.drv.FailWhen(nil); !errors.Is(err, faulty.ErrInjected) {
			t.Fatalf("with %v failing: %v", c.methods, err)
		}
		r.wake()
		r.expect(s, b, value)
		r.expect(s, grower, value)
	}
	r.Free(b, grower)
	r.trimAll()
}
