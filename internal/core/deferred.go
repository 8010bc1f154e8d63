package core

import (
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// deferred gives memory back when its work has finished, for the strategies that have no pool to keep it in.
type deferred struct {
	owner   *Allocator
	workers sync.WaitGroup
	oneCall lockrank.Mutex[lockrank.Release] // a release can block in the driver, and many at once would each hold a thread

	mu   lockrank.Mutex[lockrank.Deferred]
	jobs map[*deferredJob]struct{}
}

type deferredJob struct {
	size  int
	marks []timeline.Mark
}

// after calls release now if the marks are reached, and otherwise on another goroutine when they are.
func (d *deferred) after(marks []timeline.Mark, size int, release func()) {
	if marks = slices.DeleteFunc(marks, timeline.Mark.Poll); len(marks) == 0 {
		release()
		return
	}
	job := &deferredJob{size, slices.Clone(marks)}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.jobs == nil {
		d.jobs = map[*deferredJob]struct{}{}
	}
	d.jobs[job] = struct{}{}
	d.workers.Go(func() {
		d.owner.releases.Do(func() error {
			err := AwaitAll(job.marks)
			if err == nil {
				d.oneCall.Lock()
				defer d.oneCall.Unlock()
				release()
			}
			return err
		})
		d.mu.Lock()
		delete(d.jobs, job)
		d.mu.Unlock()
		d.owner.dev.freed.Notify()
	})
}

func (d *deferred) forecast() (forecast pool.Forecast) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for job := range d.jobs {
		waiting := slices.DeleteFunc(slices.Clone(job.marks), timeline.Mark.Known)
		forecast.Merge(pool.Forecast{Pending: job.size, Marks: waiting, Busy: len(waiting) == 0})
	}
	return forecast
}

func (d *deferred) marks() (marks []timeline.Mark) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for job := range d.jobs {
		marks = append(marks, job.marks...)
	}
	return marks
}

func (d *deferred) close() { d.workers.Wait() }
