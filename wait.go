package gpumem

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// AllocWait is [Allocator.Alloc], but waits for room until ctx ends. Waiters are served in the order of their coming,
// so small requests do not starve a large one; a plain Alloc does not queue. A request that could never fit fails at
// once with [ErrOutOfMemory].
//
// Goroutines that wait while they hold buffers can block each other. Use [AllocWaitAll] to get all of them at once.
//
// When ctx ends, the error wraps ctx.Err(), and not ErrOutOfMemory. For a tensor, give the result to [AsTensor].
func (a *Allocator) AllocWait(ctx context.Context, s *Stream, size int, opts ...AllocOption) (Buffer, error) {
	if len(opts) == 0 && ctx != nil && ctx.Err() == nil {
		if b := a.core().AllocInTurn(s.core(), size); !b.IsZero() {
			return bufferOf(b), nil
		}
	}
	buffers, err := waitFor(ctx, s, []Need{{Allocator: a, Size: size, Options: opts}})
	if err != nil {
		return Buffer{}, a.failAlloc(size, err)
	}
	return buffers[0], nil
}

// Need is one buffer for [AllocWaitAll].
type Need struct {
	Allocator *Allocator
	Size      int
	Options   []AllocOption

	_ struct{}
}

// AllocWaitAll is [Allocator.AllocWait] for several buffers, from any allocators of the stream's device. It returns
// all of them, in order, or none, and holds none while it waits.
func AllocWaitAll(ctx context.Context, s *Stream, needs ...Need) ([]Buffer, error) {
	buffers, err := waitFor(ctx, s, needs)
	if err != nil {
		return nil, fail(fmt.Sprintf("alloc %d buffers together", len(needs)), err)
	}
	return buffers, nil
}

func waitFor(ctx context.Context, s *Stream, needs []Need) ([]Buffer, error) {
	if err := callargs.CheckContext(ctx); err != nil {
		return nil, err
	}
	request := make([]core.Need, len(needs))
	for i, need := range needs {
		request[i] = core.Need{From: need.Allocator.core(), Size: need.Size, MaxSize: callargs.Apply(allocSettings{}, need.Options).maxSize}
	}
	taken, err := core.AllocWait(ctx, s.core(), request)
	buffers := make([]Buffer, len(taken))
	for i, b := range taken {
		if buffers[i] = bufferOf(b); err == nil && callargs.Apply(allocSettings{}, needs[i].Options).zeroed {
			err = ops.Clear(b, s.core())
		}
	}
	if err != nil {
		for _, b := range taken {
			_ = b.Free() // It was live a moment ago, and the first error says more.
		}
		return nil, err
	}
	return buffers, nil
}
