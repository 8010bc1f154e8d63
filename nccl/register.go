package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/ranks/libnccl"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Registration is a buffer that NCCL may use in place, without its staging copies. It holds the buffer, as
// Buffer.Hold does, until it or its communicator is closed, or the communicator is aborted.
//
// In any one collective, all ranks pass registered memory or none does.
type Registration struct {
	comm    *Comm
	addr    uintptr
	size    int
	release func()
	closed  atomic.Bool

	handle, window uintptr
	skipped        bool // NCCL was not told of the buffer
	reason         string
}

// Register registers a GPU buffer with ncclCommRegister. It is collective: if it fails on one rank it fails on all.
//
// Use memory of [NewResource]. If NCCL could not use some rank's buffer in place, as it cannot a pool's, no rank
// registers: collectives still work on the buffer, [Registration.Path] is "none" and [Registration.Reason] says why.
func (c *Comm) Register(ctx context.Context, b gpumem.Buffer) (*Registration, error) {
	r, err := c.register(ctx, core.Handle(b).Buffer(), false)
	return r, wrap("register", err)
}

// RegisterWindow makes a symmetric window of each rank's buffer, and is collective. The buffers have one length,
// come from [NewResource], and start the same multiple of 4,096 bytes into regions of one size, as those of a Direct
// allocator do. In a collective, all ranks must use the same offsets in the window.
//
// Where NCCL gives any rank no window, all register as [Comm.Register] does, and [Registration.Reason] says why.
func (c *Comm) RegisterWindow(ctx context.Context, b gpumem.Buffer) (*Registration, error) {
	r, err := c.register(ctx, core.Handle(b).Buffer(), true)
	return r, wrap("register a window", err)
}

func (c *Comm) register(ctx context.Context, b core.Buffer, window bool) (*Registration, error) {
	if err := cmp.Or(c.check(), callargs.CheckContext(ctx)); err != nil {
		return nil, err
	}
	r := &Registration{comm: c, size: b.Len(), release: func() {}}
	holdErr := c.withLock(ctx, func() error { return r.hold(b, window) })
	request := "a buffer"
	if window {
		at, _ := c.lib.PlacementOf(r.addr, r.size)
		request = fmt.Sprintf("a window of %d bytes at byte %d of a region of %d", r.size, at.Offset, at.RegionSize)
	}
	err := c.group.Same(ctx, "NCCL registration", request, holdErr)
	if err == nil && window {
		err = r.makeWindow(ctx)
	}
	if err == nil && r.window == 0 {
		err = r.makeBuffer(ctx)
	}
	if err != nil {
		// Nothing has used it. If this fails, the communicator has ended and released it.
		_ = c.withLock(context.WithoutCancel(ctx), func() error { return c.deregister(r) })
		return nil, err
	}
	return r, nil
}

// hold holds the buffer and lists the registration. The caller holds the communicator's lock.
func (r *Registration) hold(b core.Buffer, window bool) error {
	release, err := b.Hold()
	if err != nil {
		return err
	}
	if r.addr, err = b.Addr(); err == nil {
		err = r.checkBuffer(b, window)
	}
	if err != nil {
		release()
		return err
	}
	r.release, r.comm.registrations = release, append(r.comm.registrations, r)
	return nil
}

func (r *Registration) checkBuffer(b core.Buffer, window bool) error {
	c, public := r.comm, gpumem.Buffer(b.Handle())
	overlaps := func(other *Registration) bool {
		return r.addr < other.addr+uintptr(other.size) && other.addr < r.addr+uintptr(r.size)
	}
	switch at, ours := c.lib.PlacementOf(r.addr, r.size); {
	case (*core.Device)(public.Device()) != c.dev:
		return fmt.Errorf("the buffer belongs to another device than the communicator's %s", c.dev.Info().Name())
	case public.Kind() != gpumem.GPU || r.size == 0:
		return fmt.Errorf("the buffer is %d bytes of %v memory; it must be GPU memory, and not empty", r.size, public.Kind())
	case slices.ContainsFunc(c.registrations, overlaps):
		return errors.New("some of the buffer is registered already")
	case window && !ours:
		return errors.New("a window needs a buffer from an allocator whose Resource is nccl.NewResource")
	case window && at.Offset%libnccl.WindowAlignment != 0:
		return fmt.Errorf("the buffer starts %d bytes into its region, which is no multiple of %d; use the Direct strategy", at.Offset, libnccl.WindowAlignment)
	}
	return nil
}

// makeWindow leaves every rank with a window, or every rank without.
func (r *Registration) makeWindow(ctx context.Context) error {
	c := r.comm
	if !c.lib.HasWindows() {
		r.reason = fmt.Sprintf("windows need NCCL %v, and this is %v", libnccl.SinceWindows, c.lib.Version)
		return nil
	}
	err := c.withLock(ctx, func() (err error) {
		r.window, err = c.lib.RegisterWindow(c.handle, r.addr, r.size, func(started error) error { return c.awaitCall(ctx, started) })
		return err
	})
	if err != nil {
		return c.fail(err) // The others are waiting inside NCCL.
	}
	made, err := ranks.Gather(ctx, c.group, "NCCL window registered", r.window != 0, nil)
	if err != nil {
		return err
	}
	without := slices.Index(made, false)
	if without < 0 {
		return nil
	}
	r.reason = fmt.Sprintf("NCCL gave rank %d no window: it has no symmetric memory for these ranks", without)
	return c.withLock(ctx, func() error {
		err := r.undo()
		r.window = 0
		return err
	})
}

// makeBuffer registers plainly on every rank, or on none.
func (r *Registration) makeBuffer(ctx context.Context) error {
	c := r.comm
	if agreed, err := r.agreeToRegister(ctx); !agreed {
		r.skipped = true
		return err
	}
	return c.group.Agree(ctx, "NCCL buffer registered", c.withLock(ctx, func() (err error) {
		if r.handle, err = c.lib.Register(c.handle, r.addr, r.size); err == nil && r.handle == 0 {
			r.addReason("NCCL ignores the registration")
		}
		return err
	}))
}

func (r *Registration) addReason(reason string) {
	r.reason = strings.TrimPrefix(r.reason+"; "+reason, "; ")
}

// undo deregisters the memory from NCCL. If that fails it aborts, since nothing else makes the memory safe to reuse.
// The caller holds the communicator's lock.
func (r *Registration) undo() (err error) {
	switch c := r.comm; {
	case r.window != 0:
		err = c.lib.DeregisterWindow(c.handle, r.window)
	case r.handle != 0:
		err = c.lib.Deregister(c.handle, r.handle)
	}
	if err != nil {
		err = r.comm.fail(err)
		r.comm.abort()
	}
	return err
}

// deregister ends r and releases its buffer, which must be idle. The caller holds c.sem.
func (c *Comm) deregister(r *Registration) error {
	at := slices.Index(c.registrations, r)
	if at < 0 {
		return nil
	}
	if err := r.undo(); err != nil {
		return err
	}
	c.registrations = slices.Delete(c.registrations, at, at+1)
	r.closed.Store(true)
	r.release()
	return nil
}

// Window is the ncclWindow_t, or 0 if the buffer is not a window. It is valid while the registration holds the buffer.
func (r *Registration) Window() uintptr {
	if r == nil {
		return 0
	}
	return r.window
}

// Path is "window", "buffer" or "none". More may be added. Whether a window gets symmetric kernels is NCCL's choice,
// which it does not report.
func (r *Registration) Path() string {
	switch {
	case r == nil || r.comm == nil:
		return ""
	case r.window != 0:
		return "window"
	case r.skipped:
		return "none"
	}
	return "buffer"
}

// Reason says why there is no window if one was asked for, and why NCCL cannot make full use of the buffer.
// Otherwise it is empty.
func (r *Registration) Reason() string {
	if r == nil {
		return ""
	}
	return r.reason
}

// Close waits for the communicator's queued work, then ends the registration on this rank. If ctx ends first,
// nothing changes. Closing again does nothing. It returns gpumem.ErrBusy while a graph is open that captured the
// communicator's work during the registration.
func (r *Registration) Close(ctx context.Context) error {
	if r == nil || r.comm == nil || r.closed.Load() {
		return nil
	}
	c := r.comm
	err := c.withLock(ctx, func() error {
		if !slices.Contains(c.registrations, r) {
			return nil
		}
		if err := r.refuseIfCaptured(); err != nil {
			return err
		}
		if err := c.drain(ctx); err != nil {
			return err
		}
		return c.deregister(r)
	})
	if err != nil && ctx != nil && c.check() != nil {
		if err := c.refuseIfGraphsOpen(); err != nil { // An abort frees nothing before they have all gone.
			return wrap("deregister", err)
		}
		select {
		case <-c.freed:
			return nil // The abort has done it.
		case <-ctx.Done():
		}
	}
	return wrap("deregister", err)
}
