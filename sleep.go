package gpumem

import (
	"context"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// SleepOption is a setting of [Allocator.Sleep].
type SleepOption func(*sleepSettings)

type sleepSettings struct{ core core.SleepOptions }

// WithDiscard drops the contents instead of saving them. After Wake the buffers hold anything.
func WithDiscard() SleepOption { return func(s *sleepSettings) { s.core.Discard = true } }

// WithKeptCopy keeps the pinned memory after Wake, so that the next Sleep need not pin any. It goes at Close, or with
// a Sleep and Wake that lack this option.
func WithKeptCopy() SleepOption { return func(s *sleepSettings) { s.core.KeepCopy = true } }

// Sleep waits for the work queued on the allocator's buffers, saves their contents in pinned memory and gives all its
// pages back to the device. It needs a [GPU] pool made of pages.
//
// From the start of the call until [Allocator.Wake], allocating from the allocator or touching its buffers fails with
// [ErrAsleep]; freeing them and making views is fine. Memory that is held, exported or mapped by another process
// refuses with [ErrBusy]. A Sleep that fails or is cancelled loses nothing, and one of a sleeping allocator does nothing.
func (a *Allocator) Sleep(ctx context.Context, opts ...SleepOption) error {
	err := callargs.CheckContext(ctx)
	if err == nil {
		err = a.core().Sleep(ctx, callargs.Apply(sleepSettings{}, opts).core)
	}
	return a.fail("sleep", err)
}

// SetUnchanged promises that no work queued from now on writes to the allocator's buffers, as suits weights. The next
// sleep copies the contents out and keeps that copy, and later ones copy nothing. A write that breaks the promise is
// lost at such a sleep.
//
// The promise ends with SetUnchanged(false), and when a buffer is allocated or grown there; a free does not end it. After
// writing, promise again, and the next sleep makes a new copy.
func (a *Allocator) SetUnchanged(unchanged bool) error {
	return a.fail("declare the contents of", a.core().SetUnchanged(unchanged))
}

// Wake restores every buffer at its old address, and returns when the contents are back. If they do not fit, it fails
// with [ErrOutOfMemory]. A Wake that fails changes nothing and can be tried again, and one of an allocator that is
// awake does nothing.
func (a *Allocator) Wake(ctx context.Context) error { return a.wake(ctx, false) }

// WakeWait is [Allocator.Wake], but waits for room as [Allocator.AllocWait] does.
func (a *Allocator) WakeWait(ctx context.Context) error { return a.wake(ctx, true) }

func (a *Allocator) wake(ctx context.Context, patient bool) error {
	err := callargs.CheckContext(ctx)
	if err == nil {
		err = a.core().Wake(ctx, patient)
	}
	return a.fail("wake", err)
}
