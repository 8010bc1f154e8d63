package gpumem_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// counted queues a function on s that adds to the count.
func (r rig) counted(s *gpumem.Stream, count *atomic.Int32) {
	r.Helper()
	r.ok(s.Run(func([][]byte) error { count.Add(1); return nil }))
}

func (r rig) brief() context.Context {
	ctx, cancel := context.WithTimeout(r.Context(), 5*time.Millisecond)
	r.Cleanup(cancel)
	return ctx
}

func TestCancellingSyncEndsTheWaitButNotTheWork(t *testing.T) {
	r := newRig(t)
	var ran atomic.Int32
	resume := r.stall(r.s)
	r.counted(r.s, &ran)
	r.refused(r.s.Sync(r.brief()), context.DeadlineExceeded)
	r.equal("runs while stalled", ran.Load(), 0)
	resume()
	r.sync()
	r.equal("runs", ran.Load(), 1)
}

func TestEventOrdersOneStreamAfterAnother(t *testing.T) {
	r := newRig(t)
	e, follower := need(r.dev.NewEvent())(r), r.aside
	r.ok(e.Sync(r.ctx()), follower.Wait(e), follower.Sync(r.ctx()))
	r.equal("done before any Record", need(e.Done())(r), true)
	var ran atomic.Int32
	for round := range 2 {
		resume := r.stall(r.s)
		r.ok(r.s.Record(e), follower.Wait(e))
		r.counted(follower, &ran)
		r.refused(e.Sync(r.brief()), context.DeadlineExceeded)
		r.equal("while stalled", []any{need(e.Done())(r), ran.Load()}, []any{false, round})
		resume()
		r.ok(e.Sync(r.ctx()), follower.Sync(r.ctx()))
		r.equal("afterwards", []any{need(e.Done())(r), ran.Load()}, []any{true, round + 1})
	}
}

func TestClosingAnEventKeepsStreamsWaiting(t *testing.T) {
	r := newRig(t)
	e, follower := need(r.dev.NewEvent())(r), r.aside
	resume := r.stall(r.s)
	r.ok(r.s.Record(e), follower.Wait(e), e.Close(), e.Close())
	r.refused(follower.Sync(r.brief()), context.DeadlineExceeded)
	resume()
	r.ok(follower.Sync(r.ctx()))
}

func TestEventsTimeTheWorkBetweenThem(t *testing.T) {
	r := newRig(t)
	start, end := need(r.dev.NewEvent(gpumem.WithTiming()))(r), need(r.dev.NewEvent(gpumem.WithTiming()))(r)
	untimed := need(r.dev.NewEvent())(r)
	r.refused(errorOf(end.Since(start)), "not been recorded")

	began := time.Now()
	r.ok(r.s.Record(untimed), r.s.Record(start), start.Sync(r.ctx()))
	resume := r.stall(r.s)
	r.ok(r.s.Record(end))
	r.refused(errorOf(end.Since(start)), gpumem.ErrBusy, "Sync it first")
	time.Sleep(10 * time.Millisecond)
	resume()
	r.ok(end.Sync(r.ctx()))
	if got, most := need(end.Since(start))(r), time.Since(began)+time.Millisecond; got < 9*time.Millisecond || got > most {
		t.Errorf("a stall of 10ms within %v was timed as %v", most, got)
	}
	r.refused(errorOf(end.Since(untimed)), "WithTiming")
}

func TestAdoptedStreamSharesItsHandlePriorityAndQueue(t *testing.T) {
	r := newRig(t)
	urgent := need(r.dev.NewStream(gpumem.WithPriority(-1)))(r)
	adopted := need(r.dev.AdoptStream(urgent.Handle()))(r)
	priority := func(s *gpumem.Stream) int { return (*core.Stream)(s).Priority() }
	r.equal("priorities", []int{priority(r.s), priority(urgent), priority(adopted)}, []int{0, -1, -1})
	r.equal("handle", adopted.Handle(), urgent.Handle())
	resume := r.stall(urgent)
	r.refused(adopted.Sync(r.brief()), context.DeadlineExceeded)
	resume()
	r.ok(adopted.Sync(r.ctx()), adopted.Close())

	var ran atomic.Int32
	r.counted(urgent, &ran)
	r.ok(urgent.Sync(r.ctx()))
	r.equal("runs on the stream that was lent", ran.Load(), 1)
}

func TestDefaultStreamCanBeAdopted(t *testing.T) {
	r := newRig(t)
	r.s = need(r.dev.AdoptStream(0))(r)
	b := r.alloc(gpumem.GPU, 1001)
	r.holds(b, r.scribble(b))
}

func TestClosedStreamFinishesItsWorkAndItsBuffersLive(t *testing.T) {
	r := newRig(t)
	s, e := testdev.NewStream(t, r.dev), need(r.dev.NewEvent())(r)
	b := r.own(s.Alloc(3))
	r.ok(b.Fill(s, 1), s.Sync(r.ctx()))
	resume := r.stall(s)
	r.ok(b.Fill(s, 2), s.Record(e), s.Close(), s.Close(), r.s.Wait(e))
	resume()
	r.holds(b, []byte{2, 2, 2})
	if b.Stream() != s || b.Device() != r.dev || s.Device() != r.dev {
		t.Error("the buffer has lost its stream or its device")
	}
}

func TestRunSeesEarlierWorkAndLaterWorkSeesIt(t *testing.T) {
	r := newRig(t)
	for _, kind := range everyKind {
		in, out, gpu := r.alloc(kind, 3), r.alloc(kind, 3), r.alloc(gpumem.GPU, 3)
		r.ok(in.Fill(r.s, 5))
		err := r.s.Run(func(data [][]byte) error {
			time.Sleep(time.Millisecond)
			for i, value := range data[0] {
				data[1][i] = value + byte(i)
			}
			return nil
		}, in, out)
		if kind == gpumem.GPU && r.dev.Info().Backend != "host" {
			r.refused(err, gpumem.ErrNotHostVisible, "buffer 0")
			continue
		}
		r.ok(err, gpu.CopyFrom(r.s, out))
		r.holds(gpu, []byte{5, 6, 7})
	}
}

func TestErrorFromRunStaysWithItsStream(t *testing.T) {
	r := newRig(t)
	broken, e, fault := testdev.NewStream(t, r.dev), need(r.dev.NewEvent())(r), errors.New("no such row")
	var ran atomic.Int32
	r.ok(broken.Run(func([][]byte) error { return fault }))
	r.counted(broken, &ran)
	r.ok(broken.Record(e))
	for range 2 {
		r.refused(broken.Sync(r.ctx()), fault, "given to Run")
		r.refused(e.Sync(r.ctx()), fault)
	}
	r.equal("later runs", ran.Load(), 1)
	r.sync()
}

func TestDoNestsAndReturnsTheErrorUnchanged(t *testing.T) {
	r := newRig(t)
	fault := errors.New("foreign")
	err := r.dev.Do(func() error {
		b := r.alloc(gpumem.GPU, 9)
		r.holds(b, r.scribble(b))
		return r.dev.Do(func() error { return fault })
	})
	if err != fault { //nolint:errorlint // It must not be wrapped.
		t.Errorf("got %v, want %v", err, fault)
	}
}
