package model

import (
	"bytes"
	"context"
	"runtime"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// call is a call that runs on another goroutine.
type call struct {
	r       *pooled
	cancel  context.CancelFunc
	done    chan struct{}
	buffers []gpumem.Buffer
	err     error
}

func (r *pooled) begin(fn func(context.Context) ([]gpumem.Buffer, error)) *call {
	ctx, cancel := context.WithTimeout(r.Ctx, patience)
	c := &call{r: r, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(c.done)
		c.buffers, c.err = fn(ctx)
	}()
	r.Cleanup(func() {
		cancel()
		<-c.done
	})
	return c
}

func (r *pooled) beginCall(fn func(context.Context) error) *call {
	return r.begin(func(ctx context.Context) ([]gpumem.Buffer, error) { return nil, fn(ctx) })
}

// queue returns once the request is waiting, so that requests come in a known order.
func (r *pooled) queue(s *gpumem.Stream, needs ...gpumem.Need) *call {
	r.Helper()
	return r.queueCall(func(ctx context.Context) (buffers []gpumem.Buffer, err error) {
		if len(needs) > 1 {
			return gpumem.AllocWaitAll(ctx, s, needs...)
		}
		b, err := needs[0].Allocator.AllocWait(ctx, s, needs[0].Size, needs[0].Options...)
		return []gpumem.Buffer{b}, err
	})
}

func (r *pooled) queueCall(fn func(context.Context) ([]gpumem.Buffer, error)) *call {
	r.Helper()
	testkit.Eventually(r, "the earlier waiters are parked", func() bool { parked, all := waiters(); return parked == all })
	_, before := waiters()
	c := r.begin(fn)
	testkit.Eventually(r, "the request waits", func() bool {
		c.stillWaits()
		parked, _ := waiters()
		return parked > before
	})
	return c
}

// waiters counts the goroutines that are after memory. Only their stacks tell that they have their place in a queue.
func waiters() (parked, all int) {
	stacks := make([]byte, 256*kib)
	for stack := range bytes.SplitSeq(stacks[:runtime.Stack(stacks, true)], []byte("\n\n")) {
		if !bytes.Contains(stack, []byte("core.(*retrier).run(")) {
			continue
		}
		all++
		queued := bytes.Contains(stack, []byte("(*waitQueues).enter(")) || bytes.Contains(stack, []byte("core.awaitChange("))
		if queued && bytes.Contains(stack, []byte(" [select")) {
			parked++
		}
	}
	return parked, all
}

func need(a *gpumem.Allocator, size int) gpumem.Need { return gpumem.Need{Allocator: a, Size: size} }

func (c *call) stillWaits() {
	c.r.Helper()
	select {
	case <-c.done:
		c.r.Fatalf("a call that should wait has ended with %v", c.err)
	default:
	}
}

// staysWaiting gives a call that is going to end wrongly the time to do so.
func (c *call) staysWaiting() {
	c.r.Helper()
	time.Sleep(10 * time.Millisecond)
	c.stillWaits()
}

func (c *call) succeeds() []gpumem.Buffer {
	c.r.Helper()
	<-c.done
	c.r.OK(c.err)
	return c.buffers
}

func (c *call) fails(want error) {
	c.r.Helper()
	<-c.done
	c.r.Is(c.err, want)
}

// with is the same test with another allocator of its device.
func (r *pooled) with(v variant) *pooled {
	r.Helper()
	other := *r
	var err error
	other.pool, err = v.open(r.Dev)
	r.OK(err)
	return &other
}

func (r *pooled) budget(limit int) *gpumem.Budget {
	r.Helper()
	budget, err := gpumem.NewBudget(limit)
	r.OK(err)
	return budget
}

func (v variant) on(budget *gpumem.Budget) variant {
	v.Budget = budget
	return v
}

// unit is a size that the variant reserves exactly.
func (v variant) unit() int {
	if v.Strategy == gpumem.DriverPool {
		return 32 * mib
	}
	return page
}

func (r *pooled) reserves(want int) {
	r.Helper()
	if stats := r.pool.Stats(); stats.Reserved != want {
		r.Fatalf("%v; want %d bytes reserved", stats, want)
	}
}
