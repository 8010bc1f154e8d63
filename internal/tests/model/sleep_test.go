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

func (r *rig) sleep(opts ...gpumem.SleepOption) {
	r.Helper()
	r.ok(r.pool.Sleep(r.ctx, opts...))
	if stats := r.pool.Stats(); !stats.Asleep || stats.Reserved != 0 {
		r.Fatalf("after Sleep: %+v", stats)
	}
}

func (r *rig) wake() {
	r.Helper()
	r.ok(r.pool.Wake(r.ctx))
}

func (r *rig) beginSleep() *call {
	c := r.beginCall(func(ctx context.Context) error { return r.pool.Sleep(ctx) })
	testkit.Eventually(r, "Sleep has begun", func() bool { return r.pool.Stats().Asleep })
	return c
}

func TestWakeRestoresAddressesAndBytes(t *testing.T) {
	each(t, []variant{paged, {name: "large-pages", config: config{PageSize: 4 * page}}}, func(r *rig) {
		a, b := r.stream(), r.stream()
		hole := r.alloc(a, 3*page)
		buffers := []gpumem.Buffer{r.filled(a, 100, 0), r.filled(a, page+1, 1), r.filled(b, 17*page, 2), r.growable(b, page+1, 3), r.alloc(a, 0)}
		r.free(hole)
		r.ok(b.Close())
		var addrs []uintptr
		for _, buffer := range buffers {
			addrs = append(addrs, r.addr(buffer))
		}
		for range 2 {
			r.sleep()
			r.sleep()
			r.wake()
			r.wake()
		}
		for i, buffer := range buffers[:4] {
			if r.expect(a, buffer, byte(i)); r.addr(buffer) != addrs[i] {
				r.Errorf("buffer %d has moved", i)
			}
		}
		r.free(buffers[3:]...)
		r.checkSegments()
		r.free(append(buffers[:3], r.filled(a, 3*page, 9))...)
		r.trimAll()
	})
}

func TestSleepingBuffersRefuseUse(t *testing.T) {
	r := newRig(t, paged)
	s := r.stream()
	b, grower, outside := r.filled(s, kib, 1), r.growable(s, kib, 2), r.with(paged).alloc(s, kib)
	r.sleep()
	second := func(_ any, err error) error { return err }
	for i, err := range []error{
		b.Fill(s, 0), b.CopyFrom(s, outside), outside.CopyFrom(s, b), s.CopyBatch([]gpumem.Copy{{Dst: outside, Src: b}}),
		holds(r.ctx, s, b, 1), second(b.Ptr(s)), second(b.Hold()), second(b.Resize(s, mib)), second(grower.Resize(s, 0)),
		second(b.WriterAt(r.ctx, s).WriteAt([]byte{0}, 0)), second(r.pool.Alloc(s, kib)), second(r.pool.AllocWait(r.ctx, s, kib)),
	} {
		if !errors.Is(err, gpumem.ErrAsleep) {
			t.Errorf("use %d gave %v", i, err)
		}
	}
	part, err := r.view(b, 1, 7).Retain()
	r.ok(err)
	r.free(b, grower, outside)
	r.trimsTo(0)
	r.wake()
	r.reserves(page)
	r.expect(s, part, 1)
	r.free(part)
}

func TestSleepWaitsForQueuedWork(t *testing.T) {
	r := newRig(t, paged)
	home, writer, reader := r.stream(), r.stream(), r.stream()
	b, freed, witness := r.filled(home, kib, 1), r.filled(home, page, 3), r.with(pinned).alloc(nil, kib)
	r.sync(home)
	resumeWriter, resumeReader := r.stall(writer), r.stall(reader)
	r.ok(b.Fill(writer, 2))
	r.ok(witness.CopyFrom(reader, r.view(freed, 0, kib)))
	r.free(freed)

	cancelled := r.beginSleep()
	testkit.Eventually(r, "memory that is at hand is refused too", func() bool {
		early, err := r.pool.Alloc(home, kib)
		r.free(early)
		return errors.Is(err, gpumem.ErrAsleep)
	})
	cancelled.cancel()
	cancelled.fails(context.Canceled)
	r.free(r.filled(home, kib, 4))

	sleep := r.beginSleep()
	sleep.staysWaiting()
	resumeWriter()
	sleep.staysWaiting()
	resumeReader()
	sleep.succeeds()
	r.wake()
	r.expect(home, b, 2)
	r.expect(home, witness, 3)
	r.free(b, witness)
}

func TestCloseEndsASleepThatWaits(t *testing.T) {
	r := newRig(t, paged)
	s := r.stream()
	resume := r.stall(s)
	r.free(r.filled(s, kib, 1))
	sleep := r.beginSleep()
	closing := r.beginCall(func(context.Context) error { return r.pool.Close() })
	sleep.fails(gpumem.ErrClosed)
	resume()
	closing.succeeds()
}

func TestSleepCopy(t *testing.T) {
	r := newRig(t, paged)
	s := r.stream()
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
		r.ok(b.Fill(s, value))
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
	r.ok(b.Fill(s, 5))
	r.sleep()
	r.wake()
	copyIs(0)
	r.expect(s, b, 5)

	r.sleep()
	r.free(b, more)
	r.ok(r.pool.Close())
}

func TestWakeThatDoesNotFit(t *testing.T) {
	for _, obstacle := range []string{"budget", "device"} {
		t.Run(obstacle, func(t *testing.T) {
			var r *rig
			v := paged
			if obstacle == "device" {
				r = openRig(t, v, "host", testdev.Options{HostCapacity: 4 * page})
			} else {
				r = newRig(t, v)
				v = v.on(r.budget(4 * page))
			}
			s, model, other := r.stream(), r.with(v), r.with(v)
			b := model.filled(s, 3*page, 1)
			model.sleep()
			held := other.alloc(s, 2*page)
			r.is(model.pool.Wake(r.ctx), gpumem.ErrOutOfMemory)
			model.reserves(0)
			r.is(b.Fill(s, 0), gpumem.ErrAsleep)
			wake := func(ctx context.Context) ([]gpumem.Buffer, error) { return nil, model.pool.WakeWait(ctx) }
			cancelled := r.queueCall(wake)
			cancelled.cancel()
			cancelled.fails(context.Canceled)
			first, second := r.queueCall(wake), r.queueCall(wake)
			r.free(held)
			first.succeeds()
			second.succeeds()
			r.expect(s, b, 1)

			model.sleep()
			r.ok(model.pool.SetLimit(2 * page))
			r.is(model.pool.WakeWait(r.ctx), gpumem.ErrOutOfMemory)
			r.free(b)
		})
	}
}

func TestBuffersFreedWhileAsleepNeedNoRoom(t *testing.T) {
	r := newRig(t, paged)
	home, other := r.stream(), r.stream()
	kept, dropped := r.filled(home, page, 1), r.alloc(home, 2*page)
	r.ok(dropped.Fill(other, 2))
	r.sleep(gpumem.WithKeptCopy())
	r.ok(r.pool.SetLimit(page))
	resume := r.stall(other)
	r.free(dropped)
	r.wake()
	resume()
	r.expect(home, kept, 1)
	r.ok(r.pool.SetLimit(0))
	again := r.filled(home, 2*page, 3)
	r.expect(home, again, 3)
	r.free(kept, again)
}

func TestSleepLetsWaitersThroughOrTellsThem(t *testing.T) {
	r := newRig(t, paged)
	s, budget := r.stream(), r.budget(page)
	model, other := r.with(paged.on(budget)), r.with(paged.on(budget))
	b := model.filled(s, page, 1)
	own, rival := r.queue(s, need(model.pool, page)), r.queue(s, need(other.pool, page))
	model.sleep()
	own.fails(gpumem.ErrAsleep)
	held := rival.succeeds()[0]

	r.ok(model.pool.SetEvictor(func(gpumem.Shortfall) bool { return other.pool.Sleep(r.ctx) == nil }))
	model.wake()
	r.expect(s, b, 1)
	r.free(b, held)
}

func TestHeldMemoryRefusesToSleep(t *testing.T) {
	r := newRig(t, paged)
	s := r.stream()
	b := r.filled(s, kib, 1)
	release, err := b.Hold()
	r.ok(err)
	r.is(r.pool.Sleep(r.ctx), gpumem.ErrBusy)
	r.expect(s, b, 1)
	release()
	r.sleep()
	r.free(b)
}

func TestPublishedMemoryRefusesToSleep(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("sharing needs Linux")
	}
	r := newRig(t, variant{config: config{Shareable: true}})
	s := r.stream()
	folder, err := os.MkdirTemp("", "sleep") //nolint:usetesting // A socket's path must be short.
	r.ok(err)
	defer os.RemoveAll(folder)
	server, err := share.Listen(r.dev, filepath.Join(folder, "socket"))
	r.ok(err)
	b := r.filled(s, kib, 1)
	weights, err := gpumem.AsTensor(b, dtype.Uint8, kib)
	r.ok(err)
	r.ok(server.Publish(r.ctx, "weights", weights))
	err = r.pool.Sleep(r.ctx)
	if r.is(err, gpumem.ErrBusy); !strings.Contains(err.Error(), "another process") {
		t.Error(err)
	}
	r.expect(s, b, 1)
	r.ok(server.Close())
	r.free(b)
}

// Whatever a call reports as done must still be so after any number of sleeps.
func TestSleepRacesWithEverything(t *testing.T) {
	r := newRig(t, paged)
	var workers, sleepers errgroup.Group
	var finished atomic.Bool
	for i := range 3 {
		s := r.stream()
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
				if err := r.pool.Sleep(r.ctx, gpumem.WithKeptCopy()); err != nil && !errors.Is(err, gpumem.ErrBusy) {
					return err
				}
				_, err := r.pool.Trim(r.ctx, 0)
				if err = errors.Join(err, r.pool.Wake(r.ctx)); err != nil {
					return err
				}
				time.Sleep(time.Millisecond)
			}
			return nil
		})
	}
	err := workers.Wait()
	finished.Store(true)
	r.ok(errors.Join(err, sleepers.Wait()))
	r.trimAll()
}

func (r *rig) liveThroughSleeps(s *gpumem.Stream, value byte, inPlace bool) error {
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
		func() error { return holds(r.ctx, s, b, value) },
	} {
		err := step()
		for errors.Is(err, gpumem.ErrAsleep) {
			if err = r.pool.Wake(r.ctx); err == nil {
				err = step()
			}
		}
		if err != nil {
			return errors.Join(err, b.Free())
		}
	}
	return b.Free()
}
