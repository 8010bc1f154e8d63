package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Queue queues ops on s. Several are one NCCL group: they make progress together and in no set order, so none may
// use what another writes. The tensors may be freed as soon as it returns. ctx covers the work until it has
// finished.
//
// On a stream that is capturing a graph, ctx covers only the call. All ranks must then capture ops, and launch their
// graphs at the same point among their other calls. A capture that gpumem has not been told of is refused.
func (c *Comm) Queue(ctx context.Context, s *gpumem.Stream, ops ...Op) error {
	operation := "group"
	if len(ops) == 1 {
		operation = ops[0].name()
	}
	return wrap(operation, c.queue(ctx, (*core.Stream)(s), ops))
}

func (c *Comm) queue(ctx context.Context, s *core.Stream, ops []Op) error {
	if err := cmp.Or(c.check(), callargs.CheckContext(ctx)); err != nil {
		return err
	}
	p := plan{comm: c, stream: s}
	defer p.release()
	if err := c.compare(ctx, s, ops, p.addAll(ops)); err != nil || len(p.transfers) == 0 {
		return err
	}
	return c.launch(ctx, s, func(stream uintptr) error {
		for _, t := range p.transfers {
			if err := c.lib.Queue(c.handle, stream, t); err != nil {
				return err
			}
		}
		return nil
	})
}

// compare is the check of WithChecks.
func (c *Comm) compare(ctx context.Context, s *core.Stream, ops []Op, invalid error) error {
	if !c.checked {
		return invalid
	}
	var signatures []string
	for _, op := range ops {
		if op.collective() {
			signatures = append(signatures, op.signature())
		}
	}
	if len(signatures) == 0 {
		return invalid
	}
	request := strings.Join(signatures, " and ")
	if invalid == nil && s.Capturing() {
		request += ", captured in a graph"
	}
	return c.group.Same(ctx, "NCCL collective", request, invalid)
}

// Do calls fn with the ncclComm_t, for NCCL calls of the caller's own that queue work on s. It runs inside an NCCL
// group, on one thread with the device current, and the work is then watched or captured like that of [Comm.Queue]. fn takes
// addresses with Ptr before the call, must not keep the handle or use c, and aborts the communicator if it fails.
// The communicator is non-blocking, so ncclInProgress is no failure.
func (c *Comm) Do(ctx context.Context, s *gpumem.Stream, fn func(comm uintptr) error) error {
	err := cmp.Or(c.check(), callargs.CheckContext(ctx))
	switch {
	case err != nil:
	case fn == nil:
		err = errors.New("the function is nil")
	default:
		if err = c.checkStream((*core.Stream)(s)); err == nil {
			err = c.launch(ctx, (*core.Stream)(s), func(uintptr) error { return fn(uintptr(c.handle)) })
		}
	}
	return wrap("call", err)
}

// Handle is the ncclComm_t, or 0 after Close or an abort. An abort frees it at any moment, so prefer [Comm.Do].
func (c *Comm) Handle() uintptr {
	if c.check() != nil {
		return 0
	}
	return c.publicHandle
}

func (c *Comm) checkStream(s *core.Stream) error {
	if err := s.Check(); err != nil {
		return err
	}
	if s.Device() != c.dev {
		return fmt.Errorf("the stream belongs to another device than the communicator's %s", c.dev.Info().Name())
	}
	return nil
}

// launch returns once NCCL's thread has put the work on the stream, so that whatever is queued next comes after it.
func (c *Comm) launch(ctx context.Context, s *core.Stream, queue func(stream uintptr) error) error {
	graph, err := s.BeginCall()
	if err != nil {
		return err
	}
	defer s.EndCall()
	if err := c.takeTurn(ctx); err != nil {
		return err
	}
	defer c.endTurn()
	var end timeline.Mark
	err = c.withLock(ctx, func() error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if graph != nil {
			return c.capture(ctx, graph, s, queue)
		}
		return s.Timeline().QueueUncaptured(func(stream driver.Stream) error {
			w, err := c.begin(ctx, s.Timeline())
			if err != nil {
				return err
			}
			if err := c.inGroup(ctx, func() error { return queue(uintptr(stream)) }); err != nil {
				return err
			}
			end = c.queued(w)
			return nil
		})
	})
	switch {
	case err == nil:
		end.Fence() // Record the event now, so that it does not cover later work on the stream.
	case ctx.Err() != nil:
		err = c.fail(err) // The peers may have queued theirs.
	}
	return err
}

// inGroup calls queue inside an NCCL group, and waits for NCCL to finish queueing. If queue panics it aborts the
// communicator, since the peers would wait for the rest of its calls.
func (c *Comm) inGroup(ctx context.Context, queue func() error) (err error) {
	defer func() { err = c.awaitCall(ctx, err) }()
	err = errPanicked
	return c.lib.Group(queue)
}

var errPanicked = errors.New("a function panicked inside an NCCL group")
