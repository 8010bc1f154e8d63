package userbuf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
)

const (
	alignment = 256
	// A pool starts with firstSlots, or as many as fit in firstBytes. It then doubles, by at most stepBytes
	// unless it is on a switch.
	firstSlots = 8
	firstBytes = 2 << 20
	stepBytes  = 64 << 20
)

// slab is the slots that were registered together. It has either memory or a window.
type slab struct {
	first, count int
	local        core.Buffer
	addr         uintptr

	memory *multicast.Memory
	window *nccl.Registration
}

func pitchOf(size int) int { return bytesize.RoundUp(size, alignment) }

func (sl *slab) path() (path, reason string) {
	if sl.memory != nil {
		info := sl.memory.Info()
		return "multicast " + info.Path.String(), info.Reason
	}
	return "nccl " + sl.window.Path(), sl.window.Reason()
}

// grow adds a slab. Every rank computes the same size and gets the same errors. The caller holds p.sem.
func (p *Pool) grow(ctx context.Context) error {
	have := len(p.slots)
	count := max(1, min(firstSlots, firstBytes/p.pitch), min(have, stepBytes/p.pitch))
	if p.onSwitch() {
		// Each slab takes one of the switch's few multicast objects, and at least a page.
		count = max(count, have, firstBytes/2/p.pitch)
	}
	if p.cfg.MaxSlots > 0 {
		count = min(count, p.cfg.MaxSlots-have)
	}
	if count == 0 {
		return fmt.Errorf("%w: all %d slots are in use; free some or raise MaxSlots", gpumem.ErrOutOfMemory, have)
	}
	err := p.addSlab(ctx, count)
	for count > 1 && errors.Is(err, gpumem.ErrOutOfMemory) {
		if count /= 2; !p.onSwitch() {
			count = 1
		}
		err = p.addSlab(ctx, count)
	}
	return err
}

// onSwitch reports whether the newest slab has a multicast object, which is the same on every rank.
func (p *Pool) onSwitch() bool {
	if len(p.slots) == 0 {
		return false
	}
	memory := p.slots[len(p.slots)-1].slab.memory
	return memory != nil && memory.Info().Path == multicast.Switch
}

func (p *Pool) addSlab(ctx context.Context, count int) (err error) {
	sl := &slab{first: len(p.slots), count: count}
	if p.cfg.Comm != nil {
		err = p.makeWindow(ctx, sl)
	} else {
		err = p.makeMemory(ctx, sl)
	}
	if err == nil {
		if err = p.addSlots(sl); err != nil {
			err = p.group.Fail(err) // The device is closing, and the others have their slabs.
		}
	}
	if err != nil {
		return fmt.Errorf("add %d slots of %s: %w", count, bytesize.Format(p.cfg.BufferSize), err)
	}
	return nil
}

func (p *Pool) addSlots(sl *slab) (err error) {
	if sl.addr, err = sl.local.Addr(); err != nil {
		return err
	}
	if err := p.slotTable.Add(sl.local, sl.count, p.pitch, p.cfg.BufferSize); err != nil {
		return err
	}
	for range sl.count {
		p.slots = append(p.slots, slotState{slab: sl})
	}
	slabs := append(slices.Clone(*p.slabs.Load()), sl)
	slices.SortFunc(slabs, func(a, b *slab) int { return cmp.Compare(a.addr, b.addr) })
	p.slabs.Store(&slabs)

	// A device closes its newest child first, and the pool must go before its slabs.
	p.unhookDev()
	p.unhookDev = p.dev.OnClose(p.closeWithDevice)
	return nil
}

func (p *Pool) makeMemory(ctx context.Context, sl *slab) (err error) {
	opts := p.cfg.Multicast
	if first := p.coordinator().Info(); first.Barrier == multicast.Flags && first.OneLaunchLimit < math.MaxInt {
		// A shared GPU has little room for kernels that spin, and the pool's own run on its first slab.
		opts = append(slices.Clip(opts), multicast.WithBarrier(multicast.StreamOps))
	}
	sl.memory, err = multicast.Alloc(ctx, (*group.Group)(p.group), (*gpumem.Device)(p.dev), sl.count*p.pitch, opts...)
	if err != nil {
		return err
	}
	local, _ := sl.memory.Local() // If the device has closed it, addSlots fails.
	sl.local = core.Handle(local).Buffer()
	return nil
}

func (p *Pool) openWindows() error {
	if p.cfg.Comm == nil {
		return nil
	}
	dev := (*gpumem.Device)(p.dev)
	resource, err := nccl.NewResource(dev, nccl.WithLibrary(p.cfg.Comm.Info().Library))
	if err == nil {
		p.windows, err = dev.NewAllocator(gpumem.AllocatorConfig{Name: "userbuf", Strategy: gpumem.Direct, Resource: resource})
	}
	return err
}

func (p *Pool) makeWindow(ctx context.Context, sl *slab) (err error) {
	sl.local, err = (*core.Allocator)(p.windows).AllocIdle(sl.count * p.pitch)
	if err = p.group.Agree(ctx, "userbuf memory", err); err == nil {
		sl.window, err = p.cfg.Comm.RegisterWindow(ctx, gpumem.Buffer(sl.local.Handle()))
	}
	if err != nil {
		_ = sl.local.Free() // The first error is the cause.
	}
	return err
}
