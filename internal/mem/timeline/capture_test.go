package timeline

import (
	"errors"
	"testing"
)

func TestFrozenTicketsResolveToTheFenceBefore(t *testing.T) {
	withBench(t, func(b *bench) {
		b.work()
		b.ok(b.Freeze())
		b.ok(b.drv.BeginCapture(b.stream))
		during := b.Now()
		for _, err := range []error{b.Sync(b.ctx), b.Seal(), b.Freeze(), b.RefuseCapture()} {
			if !errors.Is(err, ErrCapturing) {
				t.Errorf("got %v", err)
			}
		}
		if during.Poll() {
			t.Error("a ticket was reached before the work ahead of the capture")
		}
		b.open(1)
		b.ok(b.Now().Await(b.ctx))
		g, err := b.drv.EndCapture(b.stream)
		b.ok(errors.Join(err, b.drv.DestroyGraph(g)))
		b.Thaw()
		if !during.Known() || b.work().Poll() {
			t.Error("the fence should cover the tickets of the capture, and no later work")
		}
	})
}
