package model

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// persistent repeats a step that met the injected fault, so a failure that damaged anything shows further on.
type persistent struct{ err error }

func (p *persistent) do(step func() error) {
	if p.err != nil {
		return
	}
	if p.err = step(); errors.Is(p.err, faulty.ErrInjected) {
		p.err = step()
	}
}

func TestEveryDriverCallMayFail(t *testing.T) {
	reserved := variant{name: "chunked-reserve", config: config{ChunkSize: page, Reserve: 6 * mib}}
	warmed := variant{name: "driver-reserve", config: config{Strategy: gpumem.DriverPool, Reserve: mib}}
	for _, v := range []variant{paged.limited(8 * mib), noVirtual.limited(12 * mib), reserved, resourced, pinned, warmed, direct} {
		t.Run(v.name, func(t *testing.T) {
			testdev.SweepWith(t, "", testdev.Options{}, v.prepare, func(dev *gpumem.Device) error {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				return lifeOfAPool(ctx, dev, v)
			})
		})
	}
}

func lifeOfAPool(ctx context.Context, dev *gpumem.Device, v variant) error {
	var (
		p                  persistent
		pool               *gpumem.Allocator
		a, b               *gpumem.Stream
		kept, first, later gpumem.Buffer
	)
	defer func() { _, _, _ = kept.Free(), first.Free(), later.Free() }()
	p.do(func() (err error) { pool, err = v.open(dev); return err })
	p.do(func() (err error) { a, err = dev.NewStream(); return err })
	p.do(func() (err error) { b, err = dev.NewStream(); return err })
	p.do(func() (err error) { kept, err = pool.Alloc(a, 4*kib); return err })
	p.do(func() error { return kept.Fill(a, 1) })
	p.do(func() (err error) { first, err = pool.Alloc(a, 5*mib); return err })
	p.do(func() error { return first.Fill(b, 2) })
	p.do(first.Free)
	p.do(func() (err error) { later, err = pool.Alloc(b, 3*mib); return err })
	p.do(func() error { return later.Fill(b, 3) })
	p.do(func() (err error) { kept, err = kept.Resize(b, 8*kib); return err })
	p.do(a.Close)
	p.do(func() error { _, err := pool.Trim(ctx, 0); return err })
	p.do(func() error { return holdsAt(ctx, b, kept, 0, 1) })
	p.do(func() error { return holdsAt(ctx, b, later, 3*mib-4*kib, 3) })
	p.do(kept.Free)
	p.do(later.Free)
	p.do(pool.Close)
	if p.err != nil {
		return fmt.Errorf("one fault had a lasting effect: %v", p.err) //nolint:errorlint // The sweep must not excuse it.
	}
	return nil
}

func holdsAt(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer, offset int, value byte) error {
	view, err := b.Slice(offset, 4*kib)
	if err != nil {
		return err
	}
	return holds(ctx, s, view, value)
}

func TestEveryDriverCallMayFailWhileMemoryChangesStream(t *testing.T) {
	for _, v := range []variant{paged.limited(8 * mib), chunked, pinned} {
		t.Run(v.name, func(t *testing.T) {
			if v.name == paged.name {
				testdev.NeedLinux(t, "pools of pages")
			}
			testdev.Sweep(t, func(dev *gpumem.Device) error {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				return changeOfHands(ctx, dev, v)
			})
		})
	}
}

// changeOfHands passes memory from a busy stream to another and to its heir, moves its pages and outgrows its chunks.
func changeOfHands(ctx context.Context, dev *gpumem.Device, v variant) error {
	var (
		p          persistent
		pool       *gpumem.Allocator
		a, b, heir *gpumem.Stream
		event      *gpumem.Event
		held       [7]gpumem.Buffer
	)
	defer func() {
		for _, buffer := range held {
			_ = buffer.Free()
		}
	}()
	fill := func(s *gpumem.Stream, i, value byte) {
		p.do(func() error {
			start, err := held[i].Slice(0, 4*kib)
			if err != nil {
				return err
			}
			return start.Fill(s, value)
		})
	}
	alloc := func(s *gpumem.Stream, i byte, size int) {
		p.do(func() (err error) { held[i], err = pool.Alloc(s, size); return err })
		fill(s, i, i)
	}
	p.do(func() (err error) { pool, err = v.open(dev); return err })
	p.do(func() (err error) { a, err = dev.NewStream(); return err })
	p.do(func() (err error) { b, err = dev.NewStream(); return err })
	p.do(func() (err error) { event, err = dev.NewEvent(); return err })
	alloc(a, 0, 3*mib)
	alloc(a, 1, 256*kib)
	p.do(func() error { return a.Record(event) })
	p.do(func() error { return a.Run(func([][]byte) error { time.Sleep(time.Millisecond); return nil }) })
	fill(a, 0, 0xdd)
	p.do(held[0].Free)
	p.do(held[1].Free)
	p.do(func() error { return b.Wait(event) })
	alloc(b, 2, page)
	alloc(b, 3, 256*kib)
	p.do(a.Close)
	p.do(func() (err error) { heir, err = dev.NewStream(); return err })
	alloc(heir, 4, 256*kib)
	p.do(func() error { return holdsAt(ctx, b, held[2], 0, 2) })
	p.do(held[2].Free)
	p.do(func() error { return holdsAt(ctx, b, held[3], 0, 3) })
	p.do(held[3].Free)
	p.do(func() error { return holdsAt(ctx, heir, held[4], 0, 4) })
	p.do(held[4].Free)
	alloc(heir, 5, 8*mib)
	p.do(func() error { return holdsAt(ctx, heir, held[5], 0, 5) })
	p.do(held[5].Free)
	alloc(heir, 6, 256*kib)
	p.do(func() error { return holdsAt(ctx, heir, held[6], 0, 6) })
	p.do(held[6].Free)
	p.do(pool.Close)
	if p.err != nil {
		return fmt.Errorf("one fault had a lasting effect: %v", p.err) //nolint:errorlint // The sweep must not excuse it.
	}
	return nil
}
