package model

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/share"
)

func (r *pooled) sleep(opts ...gpumem.SleepOption) {
	r.Helper()
	r.OK(r.pool.Sleep(r.Ctx, opts...))
	if stats := r.pool.Stats(); !stats.Asleep || stats.Reserved != 0 {
		r.Fatalf("after Sleep: %+v", stats)
	}
}

func (r *pooled) wake() {
	r.Helper()
	r.OK(r.pool.Wake(r.Ctx))
}

func (r *pooled) beginSleep() *call {
	c := r.beginCall(func(ctx context.Context) error { return r.pool.Sleep(ctx) })
	testkit.Eventually(r, "Sleep has begun", func() bool { return r.pool.Stats().Asleep })
	return c
}

func TestWakeRestoresAddressesAndBytes(t *testing.T) {
	each(t, []variant{paged, {name: "large-pages", config: config{PageSize: 4 * page}}}, func(r *pooled) {
		a, b := r.NewStream(), r.NewStream()
		hole := r.alloc(a, 3*page)
		buffers := []gpumem.Buffer{r.filled(a, 100, 0), r.filled(a, page+1, 1), r.filled(b, 17*page, 2), r.growable(b, page+1, 3), r.alloc(a, 0)}
		r.Free(hole)
		r.OK(b.Close())
		var addrs []uintptr
		for _, buffer := range buffers {
			addrs = append(addrs, r.Addr(buffer))
		}
		for range 2 {
			r.sleep()
			r.sleep()
			r.wake()
			r.wake()
		}
		for i, buffer := range buffers[:4] {
			if r.expect(a, buffer, byte(i)); r.Addr(buffer) != addrs[i] {
				r.Errorf("buffer %d has moved", i)
			}
		}
		r.Free(buffers[3:]...)
		r.checkSegments()
		r.Free(append(buffers[:3], r.filled(a, 3*page, 9))...)
		r.trimAll()
	})
}

func TestSleepingBuffersRefuseUse(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	b, grower, outside := r.filled(s, kib, 1), r.growable(s, kib, 2), r.with(paged).alloc(s, kib)
	sleeper := testdev.AsBytes(b)
	r.sleep()
	second := func(_ any, err error) error { return err }
	for i, err := range []error{
		b.Fill(s, 0), b.CopyFrom(s, outside), outside.CopyFrom(s, b), s.CopyBatch([]gpumem.Copy{{Dst: outside, Src: b}}),
		s.CopyRows([]gpumem.TensorPair{{Dst: testdev.AsBytes(outside), Src: sleeper}}, []int{0}, []int{0}),
		holds(r.Ctx, s, b, 1), second(b.Ptr(s)), second(b.Hold()), second(b.Resize(s, mib)), second(grower.Resize(s, 0)),
		second(b.WriterAt(r.Ctx, s).WriteAt([]byte{0}, 0)), second(r.pool.Alloc(s, kib)), second(r.pool.AllocWait(r.Ctx, s, kib)),
	} {
		if !errors.Is(err, gpumem.ErrAsleep) {
			t.Errorf("use %d gave %v", i, err)
		}
	}
	part, err := r.View(b, 1, 7).Retain()
	r.OK(err)
	r.Free(b, grower, outside)
	r.trimsTo(0)
	r.wake()
	r.reserves(page)
	r.expect(s, part, 1)
	r.Free(part)
}

func TestSleepWaitsForQueuedWork(t *testing.T) {
	r := newPooled(t, paged)
	home, writer, reader := r.NewStream(), r.NewStream(), r.NewStream()
	b, freed, witness := r.filled(home, kib, 1), r.filled(home, page, 3), r.with(pinned).alloc(nil, kib)
	r.Sync(home)
	resumeWriter, resumeReader := r.Stall(writer), r.Stall(reader)
	r.OK(b.Fill(writer, 2))
	r.OK(witness.CopyFrom(reader, r.View(freed, 0, kib)))
	r.Free(freed)

	cancelled := r.beginSleep()
	testkit.Eventually(r, "memory that is at hand is refused too", func() bool {
		early, err := r.pool.Alloc(home, kib)
		r.Free(early)
		return errors.Is(err, gpumem.ErrAsleep)
	})
	cancelled.cancel()
	cancelled.fails(context.Canceled)
	r.Free(r.filled(home, kib, 4))

	sleep := r.beginSleep()
	sleep.staysWaiting()
	resumeWriter()
	sleep.staysWaiting()
	resumeReader()
	sleep.succeeds()
	r.wake()
	r.expect(home, b, 2)
	r.expect(home, witness, 3)
	r.Free(b, witness)
}

func TestCloseEndsASleepThatWaits(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	resume := r.Stall(s)
	r.Free(r.filled(s, kib, 1))
	sleep := r.beginSleep()
	closing := r.beginCall(func(context.Context) error { return r.pool.Close() })
	sleep.fails(gpumem.ErrClosed)
	resume()
	closing.succeeds()
}

func TestSleepCopy(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	b := r.filled(s, page, 1)
	copyIs := func(want int) {
		t.Helper()
		if got := r.pool.Stats().SleepCopy; got != want {
			t.Fatalf("the copy has %d bytes, want %d", got, want)
		}
	}
	var pins int
	r.drv.FailWhen(func(method string) error {
		if method == "Alloc" {
			pins++
		}
		return nil
	})
	for value := range byte(3) {
		r.OK(b.Fill(s, value))
		r.sleep(gpumem.WithKeptCopy())
		r.wake()
		copyIs(page)
	}
	if r.drv.FailWhen(nil); pins != 1 {
		t.Errorf("three sleeps pinned %d times", pins)
	}
	more := r.filled(s, page, 7)
	r.sleep(gpumem.WithKeptCopy())
	r.wake()
	copyIs(2 * page)
	r.expect(s, b, 2)
	r.expect(s, more, 7)

	r.sleep(gpumem.WithDiscard())
	copyIs(0)
	r.wake()
	r.OK(b.Fill(s, 5))
	r.sleep()
	r.wake()
	copyIs(0)
	r.expect(s, b, 5)

	r.sleep()
	r.Free(b, more)
	r.OK(r.pool.Close())
}

func TestWakeThatDoesNotFit(t *testing.T) {
	for _, obstacle := range []string{"budget", "device"} {
		t.Run(obstacle, func(t *testing.T) {
			var r *pooled
			v := paged
			if obstacle == "device" {
				r = openPooled(t, v, "host", testdev.Options{HostCapacity: 4 * page})
			} else {
				r = newPooled(t, v)
				v = v.on(r.budget(4 * page))
			}
			s, model, other := r.NewStream(), r.with(v), r.with(v)
			b := model.filled(s, 3*page, 1)
			model.sleep()
			held := other.alloc(s, 2*page)
			r.Is(model.pool.Wake(r.Ctx), gpumem.ErrOutOfMemory)
			model.reserves(0)
			r.Is(b.Fill(s, 0), gpumem.ErrAsleep)
			wake := func(ctx context.Context) ([]gpumem.Buffer, error) { return nil, model.pool.WakeWait(ctx) }
			cancelled := r.queueCall(wake)
			cancelled.cancel()
			cancelled.fails(context.Canceled)
			first, second := r.queueCall(wake), r.queueCall(wake)
			r.Free(held)
			first.succeeds()
			second.succeeds()
			r.expect(s, b, 1)

			model.sleep()
			r.OK(model.pool.SetLimit(2 * page))
			r.Is(model.pool.WakeWait(r.Ctx), gpumem.ErrOutOfMemory)
			r.Free(b)
		})
	}
}

func TestBuffersFreedWhileAsleepNeedNoRoom(t *testing.T) {
	r := newPooled(t, paged)
	home, other := r.NewStream(), r.NewStream()
	kept, dropped := r.filled(home, page, 1), r.alloc(home, 2*page)
	r.OK(dropped.Fill(other, 2))
	r.sleep(gpumem.WithKeptCopy())
	r.OK(r.pool.SetLimit(page))
	resume := r.Stall(other)
	r.Free(dropped)
	r.wake()
	resume()
	r.expect(home, kept, 1)
	r.OK(r.pool.SetLimit(0))
	again := r.filled(home, 2*page, 3)
	r.expect(home, again, 3)
	r.Free(kept, again)
}

func TestSleepLetsWaitersThroughOrTellsThem(t *testing.T) {
	r := newPooled(t, paged)
	s, budget := r.NewStream(), r.budget(page)
	model, other := r.with(paged.on(budget)), r.with(paged.on(budget))
	b := model.filled(s, page, 1)
	own, rival := r.queue(s, need(model.pool, page)), r.queue(s, need(other.pool, page))
	model.sleep()
	own.fails(gpumem.ErrAsleep)
	held := rival.succeeds()[0]

	r.OK(model.pool.SetEvictor(func(gpumem.Shortfall) bool { return other.pool.Sleep(r.Ctx) == nil }))
	model.wake()
	r.expect(s, b, 1)
	r.Free(b, held)
}

func TestHeldMemoryRefusesToSleep(t *testing.T) {
	r := newPooled(t, paged)
	s := r.NewStream()
	b := r.filled(s, kib, 1)
	release, err := b.Hold()
	r.OK(err)
	r.Is(r.pool.Sleep(r.Ctx), gpumem.ErrBusy)
	r.expect(s, b, 1)
	release()
	r.sleep()
	r.Free(b)
}

func TestPublishedMemoryRefusesToSleep(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("sharing needs Linux")
	}
	r := newPooled(t, variant{config: config{Shareable: true}})
	s := r.NewStream()
	folder, err := os.MkdirTemp("", "sleep") //nolint:usetesting // A socket's path must be short.
	r.OK(err)
	defer os.RemoveAll(folder)
	server, err := share.Listen(r.Dev, filepath.Join(folder, "socket"))
	r.OK(err)
	b := r.filled(s, kib, 1)
	weights, err := gpumem.AsTensor(b, dtype.Uint8, kib)
	r.OK(err)
	r.OK(server.Publish(r.Ctx, "weights", weights))
	err = r.pool.Sleep(r.Ctx)
	if r.Is(err, gpumem.ErrBusy); !strings.Contains(err.Error(), "another process") {
		t.Error(err)
	}
	r.expect(s, b, 1)
	r.OK(server.Close())
	r.Free(b)
}

// Whatever a call reports as done must still be so after any number of sleeps.
func TestSleepRacesWithEverything(t *testing.T) {
	r := newPooled(t, paged)
	var workers, sleepers errgroup.Group
	var finished atomic.Bool
	for i := range 3 {
		s := r.NewStream()
		workers.Go(func() error {
			for round := range scaled(24) {
				if err := r.liveThroughSleeps(s, byte(3*round+i), round%2 == 0); err != nil {
					return err
				}
			}
			return nil
		})
	}
	for range 2 {
		sleepers.Go(func() error {
			for !finished.Load() {
				if err := r.pool.Sleep(r.Ctx, gpumem.WithKeptCopy()); err != nil && !errors.Is(err, gpumem.ErrBusy) {
					return err
				}
				_, err := r.pool.Trim(r.Ctx, 0)
				if err = errors.Join(err, r.pool.Wake(r.Ctx)); err != nil {
					return err
				}
				time.Sleep(time.Millisecond)
			}
			return nil
		})
	}
	err := workers.Wait()
	finished.Store(true)
	r.OK(errors.Join(err, sleepers.Wait()))
	r.trimAll()
}

func (r *pooled) liveThroughSleeps(s *gpumem.Stream, value byte, inPlace bool) error {
	var b gpumem.Buffer
	var opts []gpumem.AllocOption
	if inPlace {
		opts = append(opts, gpumem.WithMaxSize(2*page))
	}
	for _, step := range []func() error{
		func() (err error) { b, err = r.pool.Alloc(s, 4*kib, opts...); return err },
		func() error { return b.Fill(s, value) },
		func() (err error) { b, err = b.Resize(s, page+1); return err },
		func() (err error) { b, err = b.Resize(s, 4*kib); return err },
		func() error {
			release, err := b.Hold()
			if err == nil {
				release()
			}
			return err
		},
		func() error { return holds(r.Ctx, s, b, value) },
	} {
		err := step()
		for errors.Is(err, gpumem.ErrAsleep) {
			if err = r.pool.Wake(r.Ctx); err == nil {
				err = step()
			}
		}
		if err != nil {
			return errors.Join(err, b.Free())
		}
	}
	return b.Free()
}
