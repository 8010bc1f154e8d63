package ops

import (
	"unsafe"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/transfer"
)

// converter is the transfer.Converter of one buffer of a Load.
//
// Its kernel reads a staging slot in place. A copy to the GPU first would need memory there, and the stream would pass from
// a copy engine to the multiprocessors and back for every slot, with the link idle meanwhile.
type converter struct {
	stream     *core.Stream
	dst        uintptr
	conversion *kernels.Conversion
}

// newConverter returns nil if a copy will do. It loads the kernel now, so that no worker waits for that with a slot in hand.
func newConverter(s *core.Stream, dst core.Ref, c *kernels.Conversion) (transfer.Converter, error) {
	if c.IsCopy() {
		return nil, nil
	}
	if dst.Kind == driver.GPU {
		if err := LoadBuiltin(s.Device(), kernels.Convert); err != nil {
			return nil, err
		}
	}
	return &converter{s, dst.Addr, c}, nil
}

func (c *converter) Queue(pinned []byte, at int) error {
	dev, src := c.stream.Device(), uintptr(unsafe.Pointer(unsafe.SliceData(pinned)))
	args := c.conversion.Args(c.dst, src, at, len(pinned))
	l := launches.Get().(*driver.Launch)
	defer launches.Put(l)
	if err := stateOf(dev).code.builtin.Prepare(l, kernels.Convert, kernels.ConvertShape(src, len(pinned)), args[:]...); err != nil {
		return err
	}
	return c.stream.Timeline().QueueUncaptured(func(handle driver.Stream) error { return dev.Driver().Launch(handle, l) })
}

func (c *converter) Write(data []byte, at int) { c.conversion.OnCPU(c.dst, data, at) }
