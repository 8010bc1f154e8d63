package engine

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// Workers use every kind of stream under a limit. Each fills its blocks, and has their ends copied out behind a delay, long
// after it has freed them.
func TestNoBlockIsReusedUnderQueuedWork(t *testing.T) {
	const workers, largest = 8, 3 * mib
	rounds := 60
	if testing.Short() {
		rounds = 20
	}
	r := newRig(t, gpumem.AllocatorConfig{Limit: workers * (largest + 2*mib), MaxWait: 30 * time.Second})
	var all sync.WaitGroup
	for id := range workers {
		w := &worker{rig: r, random: rand.New(rand.NewPCG(1, uint64(id))), side: r.adopted(), own: r.adopted()}
		seen := r.Alloc(gpumem.Pinned, 2*rounds)
		seenAt := r.Addr(seen)
		all.Go(func() {
			want := make([]byte, 0, 2*rounds)
			for round := range rounds {
				value := byte(id*rounds + round)
				w.request(1+w.random.IntN(largest>>w.random.IntN(8)), value, seenAt+uintptr(len(want)))
				want = append(want, value, value)
			}
			must.Do(r.drv.Synchronize())
			if got := must.Get(seen.Bytes()); string(got) != string(want) {
				t.Errorf("worker %d saw\n%v, not\n%v", id, got, want)
			}
		})
	}
	all.Wait()
	r.wantDrains(true)
}

type worker struct {
	*rig
	random    *rand.Rand
	own, side uintptr
}

func (w *worker) request(size int, value byte, seen uintptr) {
	handle, reader, way := w.own, w.own, w.random.IntN(6)
	switch way {
	case 0:
		s := must.Get(w.drv.NewStream(0))
		defer func() { must.Do(w.drv.DestroyStream(s)) }()
		handle, reader = uintptr(s), uintptr(s)
	case 1, 2:
		reader = w.side
	case 3:
		if w.random.IntN(4) == 0 {
			must.Get(w.allocator().Trim(w.Ctx, 0))
		}
	case 4:
		s := must.Get(w.drv.NewStream(0))
		defer func() { must.Do(w.drv.DestroyStream(s)) }()
		handle, reader = uintptr(s), w.side
		must.Do(errors.Join(w.dev.Adopt(handle, false), w.dev.Link(handle, reader)))
	}
	addr := must.Get(w.pool.Alloc(handle, size, 512))
	must.Do(w.drv.Fill(driver.Stream(handle), addr, uint32(value), 1, size))
	if w.follow(reader, handle); way == 4 { // The block outlives its stream.
		must.Do(w.dev.Forget(handle))
	}
	delay := time.Duration(w.random.IntN(500)) * time.Microsecond
	must.Do(w.drv.Run(driver.Stream(reader), func() { time.Sleep(delay) }))
	must.Do(w.drv.Copy(driver.Stream(reader), seen, addr, 1))
	must.Do(w.drv.Copy(driver.Stream(reader), seen+1, addr+uintptr(size)-1, 1))
	switch way {
	case 1:
		must.Do(errors.Join(w.table.RecordStream(addr, reader), w.table.Free(addr)))
	case 2: // It frees first, and makes the block's stream wait later.
		must.Do(w.table.FreeOn(addr, w.dev, reader))
		time.Sleep(delay / 2)
		w.follow(handle, reader)
	default:
		must.Do(w.table.Free(addr))
	}
}

func (w *worker) follow(later, earlier uintptr) {
	event := must.Get(w.drv.NewEvent(false))
	must.Do(errors.Join(w.drv.Record(event, driver.Stream(earlier)), w.drv.Wait(driver.Stream(later), event), w.drv.DestroyEvent(event)))
}

func TestFailingEachDriverCall(t *testing.T) {
	testdev.Sweep(t, func(dev *gpumem.Device) (err error) {
		a, err := dev.NewAllocator(gpumem.AllocatorConfig{Limit: 3 * large})
		if err != nil {
			return err
		}
		table, drv := new(Table), (*core.Device)(dev).Driver()
		d := table.NewDevice((*core.Device)(dev))
		p, g := d.NewPool((*core.Allocator)(a)), d.NewGraphPool()
		var handles []uintptr
		defer func() {
			_ = g.End()
			_ = p.Revoke()
			err = errors.Join(err, g.Close(), d.Close())
			for _, handle := range handles {
				if destroyErr := drv.DestroyStream(driver.Stream(handle)); destroyErr != nil {
					err = errors.Join(err, destroyErr, drv.DestroyStream(driver.Stream(handle)))
				}
			}
		}()
		for range 3 {
			s, err := drv.NewStream(0)
			if err != nil {
				return err
			}
			handles = append(handles, uintptr(s))
		}
		if err := errors.Join(d.Adopt(handles[0], false), d.Adopt(handles[1], false), d.Link(handles[0], handles[1]), g.Begin()); err != nil {
			return err
		}
		if _, err := g.Alloc(p, handles[0], large, 0); err != nil {
			return err
		}
		if err := g.End(); err != nil {
			return err
		}
		for _, handle := range append(handles, 0) {
			addr, err := p.Alloc(handle, 2*large, 4096)
			if err == nil {
				err = table.Free(addr)
			}
			if err != nil {
				return err
			}
		}
		if blocks := d.Counts().Blocks; blocks.Current != 1 {
			return fmt.Errorf("the blocks are %+v", blocks)
		}
		return nil
	})
}
