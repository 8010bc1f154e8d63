package ranks

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// MaxValue is the most bytes that a rank gives to one collective call.
const MaxValue = 1 << 20

// contribution is a member's part in a collective call.
type contribution struct {
	Call  string
	Value []byte       `json:",omitempty"`
	Err   *remoteError `json:",omitempty"`
}

// goodbye takes the place of a closed group's next message.
var goodbye = []byte("goodbye")

// Exchange is the collective call that all others are made of. Every member gives a value or an error, and gets
// everyone's values or a StepError. All must name the same call. Any other error has failed the job, unless the group
// was nil or closed.
func (g *Group) Exchange(ctx context.Context, call string, value []byte, stepErr error) (values [][]byte, err error) {
	err = g.withLock(ctx, func(ctx context.Context) error {
		values, err = g.round(ctx, call, value, stepErr)
		return err
	})
	return values, err
}

// withLock runs the rounds of one collective call, with no other goroutine's in between.
func (g *Group) withLock(ctx context.Context, rounds func(context.Context) error) error {
	if err := cmp.Or(g.Err(), callargs.CheckContext(ctx)); err != nil {
		return err
	}
	ctx, cancel := g.job.withTimeout(ctx)
	defer cancel()
	ctx, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	defer context.AfterFunc(g.open, func() { interrupt(errClosed) })()
	select {
	case g.sem <- struct{}{}:
		defer func() { <-g.sem }()
	case <-ctx.Done():
		return g.Fail(fmt.Errorf("it gave up a call behind another goroutine's: %w", context.Cause(ctx)))
	}
	return rounds(ctx)
}

func (g *Group) round(ctx context.Context, call string, value []byte, stepErr error) ([][]byte, error) {
	if g.job.Step != nil {
		if err := g.job.Step(call); stepErr == nil {
			stepErr = err
		}
	}
	if err := g.Err(); err != nil {
		return nil, err
	}
	if stepErr == nil && len(value) > MaxValue {
		stepErr = fmt.Errorf("its value has %d bytes, and the most is %d; move large data as tensors", len(value), MaxValue)
	}
	own := contribution{Call: call, Err: newRemoteError(g.rank, stepErr)}
	if stepErr == nil {
		own.Value = bytes.Clone(value)
	}
	g.calls++
	gather := g.follow
	if g.rank == 0 {
		gather = g.lead
	}
	all, err := gather(ctx, own)
	if err != nil {
		return nil, err
	}
	return g.outcome(all, stepErr)
}

func (g *Group) topic(call uint64) string { return fmt.Sprintf("%s.%d", g.name, call) }

func (g *Group) lead(ctx context.Context, own contribution) ([]contribution, error) {
	all := make([]contribution, len(g.members))
	all[0] = own
	for rank := 1; rank < len(all); rank++ {
		if err := g.await(ctx, own.Call, rank, 0, &all[rank]); err != nil {
			return nil, err
		}
		if theirs := all[rank].Call; theirs != own.Call {
			return nil, g.job.fail(g.members[rank], fmt.Errorf("%w: it called %q where rank %d called %q; all must make the same calls in the same order",
				ErrMismatch, theirs, g.job.Rank, own.Call))
		}
	}
	answer := encode(all)
	g.job.answering.RLock()
	defer g.job.answering.RUnlock()
	// Once some may have the result, all should.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), g.job.HeartbeatTimeout)
	defer cancel()
	for _, peer := range g.members[1:] {
		if err := g.job.send(ctx, peer, g.topic(g.calls), answer); err != nil {
			return nil, g.Fail(fmt.Errorf("it could not answer rank %d in %q: %w", peer, own.Call, err))
		}
	}
	return all, nil
}

func (g *Group) follow(ctx context.Context, own contribution) (all []contribution, err error) {
	if err := g.job.send(ctx, g.members[0], g.topic(g.calls), encode(own)); err != nil {
		return nil, g.Fail(fmt.Errorf("it could not reach rank %d in %q: %w", g.members[0], own.Call, err))
	}
	if err := g.await(ctx, own.Call, 0, resultGrace, &all); err != nil {
		return nil, err
	}
	if len(all) != len(g.members) {
		return nil, g.Fail(fmt.Errorf("it got %d values for %d ranks", len(all), len(g.members)))
	}
	return all, nil
}

// await reads a member's message of this round. A call that is given up leaves the ranks out of step, so it fails
// the job.
func (g *Group) await(ctx context.Context, call string, rank int, grace time.Duration, message any) error {
	peer := g.members[rank]
	f, err := g.job.receive(ctx, peer, g.topic(g.calls), grace)
	if errors.Is(err, errLeft) || bytes.Equal(f.body, goodbye) {
		return g.job.fail(peer, fmt.Errorf("%w: %q", errLeft, call))
	}
	if err == nil {
		err = decode(f.body, message)
	}
	switch {
	case err == nil:
		return nil
	case rank == 0:
		return g.Fail(fmt.Errorf("it stopped waiting for the others in %q: %w", call, err))
	}
	return g.Fail(fmt.Errorf("it stopped waiting for rank %d in %q: %w", peer, call, err))
}

func (g *Group) outcome(all []contribution, own error) ([][]byte, error) {
	var failed *StepError
	values := make([][]byte, len(all))
	for rank, o := range all {
		switch values[rank] = o.Value; {
		case o.Err == nil:
		case failed != nil:
			failed.others, failed.own = append(failed.others, rank), own
		case rank == g.rank:
			failed, own = &StepError{Rank: rank, Err: own}, nil
		default:
			failed = &StepError{Rank: rank, Err: o.Err}
		}
	}
	if failed != nil {
		return nil, failed
	}
	return values, nil
}

// sayGoodbye tells the other ranks that this one has closed the group, so that their next call fails at once.
func (g *Group) sayGoodbye() {
	if g.job.err() != nil {
		return
	}
	peers := g.members[:1]
	if g.rank == 0 {
		peers = g.members[1:]
	}
	for _, peer := range peers {
		ctx, cancel := cleanupContext()
		g.job.sendGoodbye(ctx, peer, g.topic(g.calls+1), goodbye)
		cancel()
	}
}
