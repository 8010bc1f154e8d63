package ops

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// Prefetch queues a migration of managed memory.
func Prefetch(b core.Buffer, s *core.Stream, to driver.Kind) error {
	ref, err := b.Acquire(s, core.Read)
	if err != nil {
		return err
	}
	defer ref.Release()
	if to != driver.GPU && to != driver.Host {
		return fmt.Errorf("memory migrates to GPU or Host, not to %v", to)
	}
	if err := requireManaged(b); err != nil || ref.Size == 0 {
		return err
	}
	return s.Timeline().QueueUncaptured(func(handle driver.Stream) error {
		return s.Device().Driver().Optional().Prefetch(handle, ref.Addr, ref.Size, to)
	})
}

// Advise sets a hint on managed memory.
func Advise(b core.Buffer, advice driver.Advice) error {
	ref, err := b.AcquireUnordered()
	if err != nil {
		return err
	}
	defer ref.Release()
	if advice >= driver.AdviceCount {
		return fmt.Errorf("%d is not a kind of advice", advice)
	}
	if err := requireManaged(b); err != nil || ref.Size == 0 {
		return err
	}
	return b.Allocator().Device().Driver().Optional().Advise(ref.Addr, ref.Size, advice)
}

func requireManaged(b core.Buffer) error {
	if b.Kind() != driver.Managed {
		return fmt.Errorf("the buffer is %v memory, not managed", b.Kind())
	}
	return nil
}
