package hostmap

import (
	"fmt"
	"os"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap/internal/numa"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

// Affinity is the part of the machine that is nearest to a GPU, where the threads that write to it run best.
type Affinity struct {
	// Node is a NUMA node of CPUs, not the one that the GPU's own memory may form. It is -1 if the system does not say.
	Node int
	// CPUs are that node's, in rising order. The process may be barred from some.
	CPUs []int

	_ [0]func()
}

// Nearest finds the NUMA node and the CPUs nearest to a device.
func Nearest(dev *gpumem.Device) (Affinity, error) {
	near := Affinity{Node: -1}
	err := (*core.Device)(dev).Call(func(drv driver.Device) (err error) {
		near.Node, near.CPUs, err = numa.Nearest(os.DirFS(numa.Root), drv.Info().NUMANode)
		return err
	})
	return near, fail("find the nearest CPUs", err)
}

// numaSource maps pages of the GPU's node and registers them, one chunk at a time, so that growing never disturbs
// live memory.
type numaSource struct {
	drv  driver.Device
	node int
}

func openNUMA(dev *core.Device, _ Config) (source, error) {
	mapping := dev.Driver().Optional().HostMapping
	if mapping == nil {
		return nil, errNoGPUMemory
	}
	node, err := mapping.MemoryNode()
	return numaSource{dev.Driver(), node}, err
}

func (numaSource) kind() driver.Kind { return driver.Pinned }

func (numaSource) close() error { return nil }

func (s numaSource) fill(c *chunk, size int) error {
	size = bytesize.RoundUp(size, os.Getpagesize())
	// Touching more than a bound node has would get the process killed instead of an error.
	if free, err := s.drv.Available(); err != nil {
		return err
	} else if size > free {
		return fmt.Errorf("%w: the GPU has %s free", driver.ErrOutOfMemory, bytesize.Format(free))
	}
	addr, err := hostmem.AllocPinnable(size, hostmem.HugePage, -1)
	if err != nil {
		return err
	}
	c.onRelease(func() error { return hostmem.Free(addr, size) })
	if err := numa.Place(addr, size, s.node); err != nil {
		return err
	}
	registered, err := s.drv.RegisterWords(addr, size)
	if err != nil {
		return err
	}
	c.onRelease(func() error { return s.drv.UnregisterWords(registered) })
	switch {
	case registered.Refusal != nil:
		return driver.Unsupported("the driver does not register the node's memory: " + registered.Refusal.Error())
	case registered.Device != addr:
		return driver.Unsupported("the GPU sees registered memory at another address than the CPU")
	}
	c.device, c.host = addr, addr
	return nil
}
