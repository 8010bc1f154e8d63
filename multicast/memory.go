package multicast

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

var (
	errNoMemory = errors.New("the memory is nil; get one from Alloc")
	errClosed   = fmt.Errorf("the memory is %w", core.ErrClosed)
)

// Memory is one rank's handle on a collective allocation. Any goroutine may call its methods.
type Memory struct {
	made       bool   // false in the zero value
	unregister func() // removes the callback that closes it with the device

	mu      sync.RWMutex           // read-held while work is queued; held through Resize and Close
	current atomic.Pointer[region] // written under mu; nil once closed
}

// Alloc gives every rank of g a zeroed block of size bytes on its own device. If it fails on one rank, or the ranks'
// arguments differ, all get an error and nothing is left allocated. Close the Memory before g and dev.
//
// On a GPU it may wait for all the work on the device.
func Alloc(ctx context.Context, g *group.Group, dev *gpumem.Device, size int, opts ...Option) (*Memory, error) {
	req := callargs.Apply(request{size: size}, opts)
	m, err := alloc(ctx, (*ranks.Group)(g), (*core.Device)(dev), req, req.check())
	return m, fail("alloc", err)
}

// AllocTensor is [Alloc] for a block that holds one tensor, whose type and shape the ranks must agree on too. The
// tensor is a view of [Memory.Local].
func AllocTensor(ctx context.Context, g *group.Group, dev *gpumem.Device, t dtype.Type, dims []int, opts ...Option) (*Memory, gpumem.Tensor, error) {
	size, err := core.TensorSize(t, dims)
	req := callargs.Apply(request{size: size}, opts)
	req.tensor = fmt.Sprint(t, dims)
	if err == nil {
		err = req.check()
	}
	m, err := alloc(ctx, (*ranks.Group)(g), (*core.Device)(dev), req, err)
	if err != nil {
		return nil, gpumem.Tensor{}, fail("alloc", err)
	}
	local, err := m.Local()
	if err != nil {
		return nil, gpumem.Tensor{}, err // The device has closed, and m with it.
	}
	x, err := gpumem.AsTensor(local, t, dims...)
	return m, x, err
}

func alloc(ctx context.Context, g *ranks.Group, dev *core.Device, req request, invalid error) (*Memory, error) {
	r, err := build(ctx, g, dev, req, invalid, nil)
	if err != nil {
		return nil, err
	}
	m := &Memory{made: true}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.current.Store(r)
	m.unregister = dev.OnClose(m.closeWithDevice)
	return m, nil
}

// Len is the bytes of each rank's block. It is 0 once the Memory is closed.
func (m *Memory) Len() int {
	if r, err := m.region(); err == nil {
		return r.size
	}
	return 0
}

// Info is the same on all ranks, apart from Signals. It is the zero value once the Memory is closed.
func (m *Memory) Info() Info {
	if r, err := m.region(); err == nil {
		return r.info
	}
	return Info{}
}

func (m *Memory) region() (*region, error) {
	if m == nil || !m.made {
		return nil, errNoMemory
	}
	if r := m.current.Load(); r != nil {
		return r, nil
	}
	return nil, errClosed
}

// lock takes m.mu and returns the open region. If it succeeds, the caller unlocks.
func (m *Memory) lock(ctx context.Context) (*region, error) {
	if _, err := m.region(); err != nil {
		return nil, err
	}
	if err := callargs.CheckContext(ctx); err != nil {
		return nil, err
	}
	m.mu.Lock()
	r, err := m.region()
	if err != nil {
		m.mu.Unlock()
	}
	return r, err
}

// Resize waits for every rank's work on the memory, and moves it to blocks of size bytes. The contents, the pads and
// signals that nobody has waited for are kept, and new bytes are zero. Addresses change and all views go stale.
//
// It is collective. While a Hold, a Retain, an export or a graph keeps a view on any rank, all get gpumem.ErrBusy.
// After an error that has not failed the group, the memory is as it was.
func (m *Memory) Resize(ctx context.Context, size int) error {
	old, err := m.lock(ctx)
	if err != nil {
		return fail("resize", err)
	}
	defer m.mu.Unlock()
	counts, err := old.quiesce(ctx, "multicast resize")
	if err != nil {
		return fail("resize", err)
	}
	req := old.request
	req.size, req.tensor = size, ""
	r, err := build(ctx, old.g, old.dev, req, req.check(), old)
	if err != nil {
		return fail("resize", err)
	}
	r.inheritSignals(counts)
	m.current.Store(r)
	old.free()
	return nil
}

// Close waits for every rank's work on the memory, and releases it. All views go stale. It is collective.
//
// While a Hold, a Retain, an export or a graph keeps a view on any rank, all get gpumem.ErrBusy and the memory stays
// open. After any other error the group has failed, and the memory is released once the work on it has ended. Closing
// again, or closing nil, does nothing.
//
// A rank that leaves early calls Group.Fail first, or closes only its device, since the others may be waiting for it.
func (m *Memory) Close(ctx context.Context) error {
	r, err := m.lock(ctx)
	if errors.Is(err, errClosed) || errors.Is(err, errNoMemory) {
		return nil
	} else if err != nil {
		return fail("close", err)
	}
	defer m.mu.Unlock()
	if _, err = r.quiesce(ctx, "multicast close"); errors.Is(err, core.ErrBusy) {
		return fail("close", err)
	} else if err != nil {
		err = r.fail(err)
		_ = r.drain(ctx) // If the work outlasts ctx, the release follows it.
	}
	m.drop()
	return fail("close", err)
}

func (m *Memory) closeWithDevice() error {
	if r := m.current.Load(); r != nil {
		// Before the lock, which a call that waits for another rank may hold.
		_ = r.fail(errors.New("it closed its device before its multicast memory"))
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.drop()
	return nil
}

// drop frees the region and marks the Memory closed. The caller holds m.mu.
func (m *Memory) drop() {
	if r := m.current.Swap(nil); r != nil {
		m.unregister()
		r.free()
	}
}

func fail(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("gpumem: multicast %s: %w", op, err)
}
