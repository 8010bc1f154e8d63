package core

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestAnEarlierMarkOvertakesALaterOne(t *testing.T) {
	dev := openHost(t, 16*page)
	s, d := must.Get(dev.NewStream(0)), &deferred{owner: dev.Default(driver.GPU)}
	t.Cleanup(d.close)
	stall := func() (timeline.Mark, func()) {
		gate := make(chan struct{})
		resume := sync.OnceFunc(func() { close(gate) })
		t.Cleanup(resume)
		must.Pass(t, s.QueueOnCPU(func() { <-gate }))
		m := s.timeline.Now()
		m.Fence()
		return m, resume
	}
	early, resumeEarly := stall()
	late, resumeLate := stall()
	var released atomic.Int64
	d.after([]timeline.Mark{late}, 10, func() { released.Add(10) })
	time.Sleep(5 * time.Millisecond) // for the worker to begin its wait
	d.after([]timeline.Mark{early}, 1, func() { released.Add(1) })
	if f := d.forecast(); f.Pending != 11 || len(f.Marks) != 1 || f.Marks[0] != early || f.Busy {
		t.Errorf("the forecast is %+v", f)
	}
	resumeEarly()
	testkit.Eventually(t, "the early job alone is released", func() bool { return released.Load() == 1 })
	resumeLate()
	d.close()
	if now, since := d.forecast(), d.forecastSince(0); released.Load() != 11 || now.WorthWaiting() || now.Pending != 0 || !since.Busy {
		t.Errorf("%d bytes were released, and the forecasts are %+v and %+v", released.Load(), now, since)
	}
}
