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
func (r streamPair) counted(s *gpumem.Stream, count *atomic.Int32) {
	r.Helper()
	r.OK(s.Run(func([][]byte) error { count.Add(1); return nil }))
}

func (r streamPair) brief() context.Context { return r.Within(5 * time.Millisecond).Ctx }

func TestCancellingSyncEndsTheWaitButNotTheWork(t *testing.T) {
	r := newPair(t)
	var ran atomic.Int32
	resume := r.Stall(r.S)
	r.counted(r.S, &ran)
	r.refused(r.S.Sync(r.brief()), context.DeadlineExceeded)
	r.equal("runs while stalled", ran.Load(), 0)
	resume()
	r.Sync(r.S)
	r.equal("runs", ran.Load(), 1)
}

func TestEventOrdersOneStreamAfterAnother(t *testing.T) {
	r := newPair(t)
	e, follower := need(r.Dev.NewEvent())(r), r.aside
	r.OK(e.Sync(r.Ctx), follower.Wait(e), follower.Sync(r.Ctx))
	r.equal("done before any Record", need(e.Done())(r), true)
	var ran atomic.Int32
	for round := range 2 {
		resume := r.Stall(r.S)
		r.OK(r.S.Record(e), follower.Wait(e))
		r.counted(follower, &ran)
		r.refused(e.Sync(r.brief()), context.DeadlineExceeded)
		r.equal("while stalled", []any{need(e.Done())(r), ran.Load()}, []any{false, round})
		resume()
		r.OK(e.Sync(r.Ctx), follower.Sync(r.Ctx))
		r.equal("afterwards", []any{need(e.Done())(r), ran.Load()}, []any{true, round + 1})
	}
}

func TestClosingAnEventKeepsStreamsWaiting(t *testing.T) {
	r := newPair(t)
	e, follower := need(r.Dev.NewEvent())(r), r.aside
	resume := r.Stall(r.S)
	r.OK(r.S.Record(e), follower.Wait(e), e.Close(), e.Close())
	r.refused(follower.Sync(r.brief()), context.DeadlineExceeded)
	resume()
	r.OK(follower.Sync(r.Ctx))
}

func TestEventsTimeTheWorkBetweenThem(t *testing.T) {
	r := newPair(t)
	start, end := need(r.Dev.NewEvent(gpumem.WithTiming()))(r), need(r.Dev.NewEvent(gpumem.WithTiming()))(r)
	untimed := need(r.Dev.NewEvent())(r)
	r.refused(errorOf(end.Since(start)), "not been recorded")

	began := time.Now()
	r.OK(r.S.Record(untimed), r.S.Record(start), start.Sync(r.Ctx))
	resume := r.Stall(r.S)
	r.OK(r.S.Record(end))
	r.refused(errorOf(end.Since(start)), gpumem.ErrBusy, "Sync it first")
	time.Sleep(10 * time.Millisecond)
	resume()
	r.OK(end.Sync(r.Ctx))
	if got, most := need(end.Since(start))(r), time.Since(began)+time.Millisecond; got < 9*time.Millisecond || got > most {
		t.Errorf("a stall of 10ms within %v was timed as %v", most, got)
	}
	r.refused(errorOf(end.Since(untimed)), "WithTiming")
}

func TestAdoptedStreamSharesItsHandlePriorityAndQueue(t *testing.T) {
	r := newPair(t)
	urgent := need(r.Dev.NewStream(gpumem.WithPriority(-1)))(r)
	adopted := need(r.Dev.AdoptStream(urgent.Handle()))(r)
	priority := func(s *gpumem.Stream) int { return (*core.Stream)(s).Priority() }
	r.equal("priorities", []int{priority(r.S), priority(urgent), priority(adopted)}, []int{0, -1, -1})
	r.equal("handle", adopted.Handle(), urgent.Handle())
	resume := r.Stall(urgent)
	r.refused(adopted.Sync(r.brief()), context.DeadlineExceeded)
	resume()
	r.OK(adopted.Sync(r.Ctx), adopted.Close())

	var ran atomic.Int32
	r.counted(urgent, &ran)
	r.OK(urgent.Sync(r.Ctx))
	r.equal("runs on the stream that was lent", ran.Load(), 1)
}

func TestDefaultStreamCanBeAdopted(t *testing.T) {
	r := newPair(t)
	r.S = need(r.Dev.AdoptStream(0))(r)
	b := r.Alloc(gpumem.GPU, 1001)
	r.Holds(b, r.scribble(b))
}

func TestClosedStreamFinishesItsWorkAndItsBuffersLive(t *testing.T) {
	r := newPair(t)
	s, e := testdev.NewStream(t, r.Dev), need(r.Dev.NewEvent())(r)
	b := r.Own(s.Alloc(3))
	r.OK(b.Fill(s, 1), s.Sync(r.Ctx))
	resume := r.Stall(s)
	r.OK(b.Fill(s, 2), s.Record(e), s.Close(), s.Close(), r.S.Wait(e))
	resume()
	r.Holds(b, []byte{2, 2, 2})
	if b.Stream() != s || b.Device() != r.Dev || s.Device() != r.Dev {
		t.Error("the buffer has lost its stream or its device")
	}
}

func TestRunSeesEarlierWorkAndLaterWorkSeesIt(t *testing.T) {
	r := newPair(t)
	for _, kind := range everyKind {
		in, out, gpu := r.Alloc(kind, 3), r.Alloc(kind, 3), r.Alloc(gpumem.GPU, 3)
		r.OK(in.Fill(r.S, 5))
		err := r.S.Run(func(data [][]byte) error {
			time.Sleep(time.Millisecond)
			for i, value := range data[0] {
				data[1][i] = value + byte(i)
			}
			return nil
		}, in, out)
		if kind == gpumem.GPU && r.Dev.Info().Backend != "host" {
			r.refused(err, gpumem.ErrNotHostVisible, "buffer 0")
			continue
		}
		r.OK(err, gpu.CopyFrom(r.S, out))
		r.Holds(gpu, []byte{5, 6, 7})
	}
}

func TestErrorFromRunStaysWithItsStream(t *testing.T) {
	r := newPair(t)
	broken, e, fault := testdev.NewStream(t, r.Dev), need(r.Dev.NewEvent())(r), errors.New("no such row")
	var ran atomic.Int32
	r.OK(broken.Run(func([][]byte) error { return fault }))
	r.counted(broken, &ran)
	r.OK(broken.Record(e))
	for range 2 {
		r.refused(broken.Sync(r.Ctx), fault, "given to Run")
		r.refused(e.Sync(r.Ctx), fault)
	}
	r.equal("later runs", ran.Load(), 1)
	r.Sync(r.S)
}

func TestDoNestsAndReturnsTheErrorUnchanged(t *testing.T) {
	r := newPair(t)
	fault := errors.New("foreign")
	err := r.Dev.Do(func() error {
		b := r.Alloc(gpumem.GPU, 9)
		r.Holds(b, r.scribble(b))
		return r.Dev.Do(func() error { return fault })
	})
	if err != fault { //nolint:errorlint // It must not be wrapped.
		t.Errorf("got %v, want %v", err, fault)
	}
}
