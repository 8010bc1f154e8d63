package timeline

import (
	"math"
	"testing"
)

func TestOnlyAnEnginesStreamIsPaced(t *testing.T) {
	withBench(t, func(b *bench) {
		own := b.work()
		if own.NoteBusy(); own.JustBusy() {
			t.Error("the program's own stream is not asked again")
		}
		engines := NewEngine(b.events, b.stream)
		engines.AllowFences()
		fenced := func() bool {
			m := engines.Now()
			m.FenceFree()
			return engines.hasFence(m.Ticket)
		}
		if !fenced() || engines.Now().JustBusy() || engines.engine.nextFence.Load() == 0 {
			t.Error("the first free or question was put off, or did not put off the next")
		}
		engines.engine.nextFence.Store(math.MaxInt64)
		engines.engine.nextPoll.Store(math.MaxInt64)
		if fenced() || !engines.Now().JustBusy() {
			t.Error("a free was fenced, or the stream asked, before its time")
		}
		b.ok(engines.Seal())
		engines.Abandon()
	})
}
