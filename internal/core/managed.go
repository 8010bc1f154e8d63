package core

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

// Prefetch queues a migration of managed memory.
func (b Buffer) Prefetch(s *Stream, to driver.Kind) error {
	pin, err := b.Acquire(s, Read)
	if err != nil {
		return err
	}
	defer pin.Release()
	if to != driver.GPU && to != driver.Host {
		return fmt.Errorf("memory migrates to GPU or Host, not to %v", to)
	}
	if err := b.requireManaged(); err != nil || pin.Size == 0 {
		return err
	}
	return s.timeline.QueueUncaptured(func(handle driver.Stream) error { return s.dev.drv.Prefetch(handle, pin.Addr, pin.Size, to) })
}

// Advise sets a hint on managed memory.
func (b Buffer) Advise(advice driver.Advice) error {
	base, err := b.lock()
	if err != nil {
		return err
	}
	base.refs++
	pin := Ref{Addr: b.addrIn(base), Size: b.size, base: base}
	b.unlock()
	defer pin.Release()
	if advice >= driver.AdviceCount {
		return fmt.Errorf("%d is not a kind of advice", advice)
	}
	if err := b.requireManaged(); err != nil || pin.Size == 0 {
		return err
	}
	return base.shard.alloc.dev.drv.Advise(pin.Addr, pin.Size, advice)
}

func (b Buffer) requireManaged() error {
	if b.Kind() != driver.Managed {
		return fmt.Errorf("the buffer is %v memory, not managed", b.Kind())
	}
	return nil
}
