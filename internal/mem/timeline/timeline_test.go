package timeline

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/host"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
)

// bench is a timeline on the host device, whose work runs only as far as the test lets it.
type bench struct {
	*Timeline
	t      rapid.TB
	drv    *faulty.Device
	ctx    context.Context //nolint:containedctx // It bounds every wait.
	gates  []chan struct{}
	opened int
	ran    atomic.Int64
	marks  []takenMark
}

type takenMark struct {
	Mark
	after int // pieces of work
}

func withBench(t rapid.TB, test func(*bench)) {
	inner, err := host.Open(host.Config{})
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	b := &bench{t: t, drv: faulty.Wrap(inner), ctx: ctx}
	s, err := b.drv.NewStream(0)
	b.ok(err)
	b.Timeline = New(NewEvents(b.drv), s)
	defer func() { b.open(len(b.gates)) }()
	test(b)

	b.drv.FailNth(0)
	b.open(len(b.gates))
	_ = b.Seal() // The test may have.
	b.Abandon()
	b.events.Trim(new(backlog.Backlog))
	b.ok(errors.Join(b.drv.DestroyStream(s), b.drv.Close()))
	if left := b.drv.Outstanding(); len(left) > 0 {
		t.Fatalf("left behind: %q", left)
	}
}

// ok lets injected faults pass, and reports whether there was no error.
func (b *bench) ok(err error) bool {
	if err != nil && !errors.Is(err, faulty.ErrInjected) {
		b.t.Helper()
		b.t.Fatal(err)
	}
	return err == nil
}

// work queues one more piece, and takes a mark after it.
func (b *bench) work() Mark {
	gate := make(chan struct{})
	err := b.Queue(func(s driver.Stream) error { return b.drv.Run(s, func() { <-gate; b.ran.Add(1) }) })
	if (!b.sealed || !errors.Is(err, ErrClosed)) && b.ok(err) {
		b.gates = append(b.gates, gate)
	}
	b.marks = append(b.marks, takenMark{b.Now(), len(b.gates)})
	return b.Now()
}

func (b *bench) open(upTo int) {
	for ; b.opened < min(upTo, len(b.gates)); b.opened++ {
		close(b.gates[b.opened])
	}
}

func (b *bench) check(*rapid.T) {
	for _, m := range b.marks {
		if m.Known() && int(b.ran.Load()) < m.after {
			b.t.Fatalf("ticket %d is reached with %d of its %d pieces of work done", m.Ticket, b.ran.Load(), m.after)
		}
	}
	for i, f := range b.fences {
		if f.users != 1 || i > 0 && f.ticket <= b.fences[i-1].ticket {
			b.t.Fatalf("fence %d is borrowed or out of order: %+v", i, f)
		}
	}
}

func TestMarksAreReachedExactlyAfterTheirWork(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		withBench(t, func(b *bench) {
			b.work()
			anyMark := func(t *rapid.T) takenMark { return b.marks[rapid.IntRange(0, len(b.marks)-1).Draw(t, "mark")] }
			t.Repeat(map[string]func(*rapid.T){
				"":      b.check,
				"work":  func(*rapid.T) { b.work() },
				"open":  func(*rapid.T) { b.open(b.opened + 1) },
				"fence": func(t *rapid.T) { anyMark(t).Fence() },
				"poll":  func(t *rapid.T) { anyMark(t).Poll() },
				"fault": func(t *rapid.T) { b.drv.FailNth(rapid.IntRange(1, 5).Draw(t, "call")) },
				"await": func(t *rapid.T) {
					m := anyMark(t)
					if b.open(len(b.gates)); b.ok(m.Await(b.ctx)) && !m.Known() {
						t.Fatal("Await returned early")
					}
				},
				"seal": func(t *rapid.T) {
					if b.sealed || len(b.marks) < 4 {
						t.Skip()
					}
					b.ok(b.Seal())
				},
			})
		})
	})
}

func TestFencedMarkDoesNotWaitForLaterWork(t *testing.T) {
	withBench(t, func(b *bench) {
		first := b.work()
		first.Fence()
		second := b.work()
		b.open(1)
		if b.ok(first.Await(b.ctx)); second.Poll() {
			t.Error("later work is reported as done")
		}
	})
}

func TestCrowdOnAStalledStreamSharesFences(t *testing.T) {
	withBench(t, func(b *bench) {
		var crowd sync.WaitGroup
		for i := range int64(4 * maxFences) {
			m := b.work()
			m.Fence()
			crowd.Go(func() {
				if err := m.Await(b.ctx); err != nil || b.ran.Load() <= i {
					t.Errorf("waiter %d returned %v after %d pieces of work", i, err, b.ran.Load())
				}
			})
		}
		if held := len(b.drv.Outstanding()); held > maxFences+1 {
			t.Errorf("%d driver objects", held)
		}
		b.open(len(b.gates))
		crowd.Wait()
	})
}

func TestCapturingStreamTakesNoFence(t *testing.T) {
	withBench(t, func(b *bench) {
		m := b.work()
		b.open(1)
		b.drv.SetCapturing(b.stream, true)
		for _, err := range []error{m.Await(b.ctx), b.Sync(b.ctx), b.Seal()} {
			if !errors.Is(err, ErrCapturing) || m.Poll() {
				t.Errorf("got %v", err)
			}
		}
		time.AfterFunc(3*time.Millisecond, func() { b.drv.SetCapturing(b.stream, false) })
		b.ok(m.AwaitPastCapture(b.ctx))
	})
}

func TestAwaitAnyEndsOnAWakeOrAMark(t *testing.T) {
	withBench(t, func(b *bench) {
		first := b.work()
		first.Fence()
		marks, wake := []Mark{b.work(), first}, make(chan struct{}, 1)
		wake <- struct{}{}
		if b.ok(AwaitAny(b.ctx, marks, wake)); first.Known() {
			t.Error("a wake reached a mark")
		}
		b.open(1)
		if b.ok(AwaitAny(b.ctx, marks, wake)); !first.Known() || marks[0].Known() {
			t.Error("only the first mark should be reached")
		}
	})
}
