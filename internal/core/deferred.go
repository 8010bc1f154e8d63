package core

import (
	"container/heap"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// deferred gives memory back when its work has finished, for the strategies that have no pool to keep it in. Each
// stream that is in the way has one queue and one goroutine, however many frees wait for it.
type deferred struct {
	owner    *Allocator
	workers  sync.WaitGroup
	oneCall  lockrank.Mutex[lockrank.Release] // a release can block in the driver, and many at once would each hold a thread
	finished atomic.Uint64                    // jobs so far; raised under mu

	mu        lockrank.Mutex[lockrank.Deferred]
	queues    map[*timeline.Timeline]*deferredQueue
	pending   int // the bytes of all jobs
	releasing int // jobs that have left their last queue
}

type deferredJob struct {
	size    int
	marks   []timeline.Mark
	release func()
	queued  int // marks that are still in a queue; under deferred.mu
}

// deferredQueue is the jobs that wait for one stream. It is guarded by deferred.mu.
type deferredQueue struct {
	waits     waitHeap
	latest    timeline.Mark
	interrupt context.CancelFunc // ends the worker's wait for the first; may be nil
}

// after calls release now if the marks are reached, and otherwise on another goroutine when they are.
func (d *deferred) after(marks []timeline.Mark, size int, release func()) {
	if marks = slices.DeleteFunc(marks, timeline.Mark.Poll); len(marks) == 0 {
		release()
		return
	}
	job := &deferredJob{size, slices.Clone(marks), release, len(marks)}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.queues == nil {
		d.queues = map[*timeline.Timeline]*deferredQueue{}
	}
	d.pending += size
	for _, m := range marks {
		q := d.queues[m.Timeline]
		if q == nil {
			q = &deferredQueue{latest: m}
			d.queues[m.Timeline] = q
			d.workers.Go(func() { d.serve(q) })
		}
		if q.interrupt != nil && len(q.waits) > 0 && m.Ticket < q.waits[0].mark.Ticket {
			q.interrupt()
		}
		q.latest.Ticket = max(q.latest.Ticket, m.Ticket)
		heap.Push(&q.waits, deferredWait{m, job})
	}
}

// serve runs until q is empty.
func (d *deferred) serve(q *deferredQueue) {
	for {
		d.mu.Lock()
		if len(q.waits) == 0 {
			delete(d.queues, q.latest.Timeline)
			d.mu.Unlock()
			return
		}
		ctx, cancel := context.WithCancel(context.Background())
		first, latest := q.waits[0].mark, q.latest
		q.interrupt = cancel
		d.mu.Unlock()

		if !first.Poll() {
			latest.Fence() // The stream may have had no room for a fence at the time of the free.
		}
		// A failure that lasts is met again by finish, which keeps the job for another try.
		_ = tryThrice(func() error { return first.AwaitPastCapture(ctx) })
		if ctx.Err() == nil {
			if job := d.pop(q); job != nil {
				d.finish(job)
			}
			d.owner.dev.freed.Notify()
		}
		cancel()
	}
}

// pop removes the first wait of q, and returns its job if that was the job's last.
func (d *deferred) pop(q *deferredQueue) *deferredJob {
	d.mu.Lock()
	defer d.mu.Unlock()
	job := heap.Pop(&q.waits).(deferredWait).job
	if job.queued--; job.queued > 0 {
		return nil
	}
	d.releasing++
	return job
}

func (d *deferred) finish(job *deferredJob) {
	d.owner.releases.Do(func() error {
		err := AwaitAll(job.marks)
		if err == nil {
			d.oneCall.Lock()
			defer d.oneCall.Unlock()
			job.release()
		}
		return err
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	d.releasing--
	d.pending -= job.size
	d.finished.Add(1)
}

func (d *deferred) forecast() pool.Forecast {
	d.mu.Lock()
	defer d.mu.Unlock()
	forecast := pool.Forecast{Pending: d.pending, Busy: d.releasing > 0}
	for _, q := range d.queues {
		switch {
		case len(q.waits) == 0:
		case q.waits[0].mark.Known():
			forecast.Busy = true
		default:
			forecast.Marks = append(forecast.Marks, q.waits[0].mark)
		}
	}
	return forecast
}

// forecastSince is the forecast for a shortage, given what d.finished was before the try. A job that has finished since
// may have made its room too late for the try, and is no longer pending, so it is a reason to try again.
func (d *deferred) forecastSince(finished uint64) pool.Forecast {
	forecast := d.forecast()
	forecast.Busy = forecast.Busy || d.finished.Load() != finished
	return forecast
}

func (d *deferred) marks() (marks []timeline.Mark) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, q := range d.queues {
		marks = append(marks, q.latest)
	}
	return marks
}

func (d *deferred) tally() Breakdown {
	d.mu.Lock()
	defer d.mu.Unlock()
	return Breakdown{Pending: d.pending}
}

func (d *deferred) close() { d.workers.Wait() }

type deferredWait struct {
	mark timeline.Mark
	job  *deferredJob
}

// waitHeap has the earliest ticket first. A later free can bring an earlier one.
type waitHeap []deferredWait

func (h *waitHeap) Len() int           { return len(*h) }
func (h *waitHeap) Less(i, j int) bool { return (*h)[i].mark.Ticket < (*h)[j].mark.Ticket }
func (h *waitHeap) Swap(i, j int)      { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *waitHeap) Push(wait any)      { *h = append(*h, wait.(deferredWait)) }

func (h *waitHeap) Pop() any {
	last := len(*h) - 1
	wait := (*h)[last]
	*h = slices.Delete(*h, last, last+1)
	return wait
}
