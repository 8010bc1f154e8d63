package cuda

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// BeginCapture implements driver.Graphs.
func (d *Device) BeginCapture(s driver.Stream) error {
	// A capture that could not be ended would leave the stream useless.
	if f, lacks := d.api.Lacks(cu.FnStreamEndCapture, cu.FnGraphDestroy, cu.FnGraphInstantiateWithFlags,
		cu.FnGraphLaunch, cu.FnGraphExecDestroy); lacks {
		return &driver.UnsupportedError{Feature: "graph capture", Reason: "the driver lacks " + f.String(), Fix: "install a newer driver"}
	}
	return d.submit(func(c cu.Caller) cu.Status {
		return c.StreamBeginCapture(uintptr(s), cu.STREAM_CAPTURE_MODE_THREAD_LOCAL)
	})
}

// AbandonCapture implements driver.Graphs.
func (d *Device) AbandonCapture(s driver.Stream) {
	// A capture that was spoiled has ended all the same, and a fatal error is latched.
	_ = d.check(d.inContext(func(c cu.Caller) cu.Status {
		captured := ffi.New[uintptr](c.Frame)
		if status := c.StreamEndCapture(uintptr(s), captured); !status.OK() {
			return status
		}
		return relaxed(c, func(c cu.Caller) cu.Status { return c.GraphDestroy(*captured) })
	}))
}

// EndCapture implements driver.Graphs. It tries on a lost device too, so that the thread is left unrestricted.
func (d *Device) EndCapture(s driver.Stream) (g driver.Graph, err error) {
	end := func(c cu.Caller) cu.Status {
		captured, executable := ffi.New[uintptr](c.Frame), ffi.New[uintptr](c.Frame)
		if status := c.StreamEndCapture(uintptr(s), captured); !status.OK() {
			return status
		}
		return relaxed(c, func(c cu.Caller) cu.Status {
			status := c.GraphInstantiateWithFlags(executable, *captured, 0)
			if status.OK() {
				g = driver.Graph(*executable)
			}
			d.logCleanup(c.GraphDestroy(*captured))
			return status
		})
	}
	err = driver.PreferablyApartFromJointLaunches(func() error { return d.check(d.inContext(end)) })
	if result := cu.ResultOf(err); result == cu.ERROR_STREAM_CAPTURE_UNJOINED {
		err = fmt.Errorf("%w: %w", driver.ErrUnjoined, err)
	} else if result == cu.ERROR_STREAM_CAPTURE_INVALIDATED {
		err = fmt.Errorf("a CUDA call that a capture forbids, such as another library's allocation or wait, spoiled it; "+
			"run the work once before capturing it: %w", err)
	}
	return g, err
}

// LaunchGraph implements driver.Graphs. A first launch may allocate, which another thread's capture must not see.
func (d *Device) LaunchGraph(g driver.Graph, s driver.Stream) error {
	return d.manage(func(c cu.Caller) cu.Status { return c.GraphLaunch(uintptr(g), uintptr(s)) })
}

// DestroyGraph implements driver.Graphs.
func (d *Device) DestroyGraph(g driver.Graph) error {
	return driver.PreferablyApartFromJointLaunches(func() error {
		return d.release(func(c cu.Caller) cu.Status { return c.GraphExecDestroy(uintptr(g)) })
	})
}
