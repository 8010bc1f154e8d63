package cuda

import (
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
)

// On a GPU, each of these now and then waits for every running kernel while no other thread can launch one.
func TestStreamsAndGraphsAreNotMadeDuringAJointLaunch(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		heldBack := func(what string, call func() error) {
			driver.BeginJointLaunch(func() bool { return false })
			ending := make(chan struct{})
			time.AfterFunc(20*time.Millisecond, func() { close(ending); driver.EndJointLaunch() })
			f.ok(call())
			select {
			case <-ending:
			default:
				t.Errorf("%s went ahead of the launch", what)
				<-ending
			}
		}
		var s driver.Stream
		heldBack("making a stream", func() error { s = f.stream(); return nil })
		addr := f.alloc(driver.GPU, 64)
		var graph driver.Graph
		f.ok(f.Do(func() error {
			f.ok(f.BeginCapture(s))
			f.ok(f.Fill(s, addr, 1, 1, 64))
			heldBack("making a graph", func() (err error) { graph, err = f.EndCapture(s); return err })
			return nil
		}))
		heldBack("destroying a graph", func() error { return f.DestroyGraph(graph) })
	})
}
