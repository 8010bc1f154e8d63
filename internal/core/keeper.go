package core

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/quota"
)

// ownWorkPatience is how long a request waits for the member's own pending memory before it troubles the other members.
const ownWorkPatience = 250 * time.Millisecond

// Keeper is the other process that keeps a shared budget, as a member sees it. It calls Budget.Notify at each change
// of the grant or of an answer.
type Keeper interface {
	// NewWant takes no place in the keeper's queue until it is asked. A gradual one can use its grant piece by piece.
	NewWant(gradual bool) Want
	// Holders says who has the budget, for an error. It may wait briefly.
	Holders() string
}

// Want is one request's place in a keeper's queue.
type Want interface {
	// Ask sets the grant that the request needs in all, and gives the answer so far. It does not wait.
	Ask(total int) Answer
	Close()
}

// Answer is how a want stands.
type Answer uint8

// The answers.
const (
	NotAsked    Answer = iota
	Searching          // the keeper is trying its resorts
	Coming             // a gradual want gets its pieces as others give them up
	Met                // the grant is large enough
	Stalled            // the resorts were not enough for now
	Unreachable        // there is no keeper for now
	Deadlocked         // the keeper has refused it, so that others can go on
	Left               // the member has closed
)

// sharing is what a budget has once it is part of one that a keeper has.
type sharing struct {
	dev    *Device
	keeper Keeper
	grant  *quota.Grant
}

// SetEngineBudget names the budget that all of an engine's pools have. catchUp completes the frees that the engine has queued.
// Call it before the device is used.
func (d *Device) SetEngineBudget(b *Budget, catchUp func()) { d.engineBudget, b.catchUp = b, catchUp }

// BudgetToShare is the engine's, or else a new one.
func (d *Device) BudgetToShare() (*Budget, error) {
	if b := d.engineBudget; b != nil {
		return b, b.refuseToShare()
	}
	return new(Budget), nil
}

func (b *Budget) refuseToShare() error {
	switch {
	case b.Shared():
		return fmt.Errorf("%w: the device has joined a budget already", ErrBusy)
	case b.meter.Used() > 0:
		return fmt.Errorf("%w: the device's pools have memory already; join before the first allocation", ErrBusy)
	}
	return nil
}

// Share makes the budget's allocators, which must be dev's, reserve only what is granted.
func (b *Budget) Share(dev *Device, keeper Keeper, grant *quota.Grant) error {
	if !grant.Attach() {
		return b.refuseToShare()
	}
	b.sharing.Store(&sharing{dev, keeper, grant})
	return nil
}

// Shared reports whether Share has succeeded.
func (b *Budget) Shared() bool { return b != nil && b.sharing.Load() != nil }

// Holders says which processes have a shared budget, and is "" for any other.
func (b *Budget) Holders() string {
	if !b.Shared() {
		return ""
	}
	return b.sharing.Load().keeper.Holders()
}

// admit refuses an allocator whose memory a shared budget cannot count.
func (b *Budget) admit(dev *Device, cfg *Config) error {
	switch {
	case !b.Shared():
		return nil
	case cfg.Kind != driver.GPU:
		return fmt.Errorf("a budget that processes share counts only GPU memory; give this %v allocator a Limit or a Budget of its own", cfg.Kind)
	case dev != b.sharing.Load().dev:
		return fmt.Errorf("the Budget is for the Device that joined it (%s), and this is another; join with this one too", b.sharing.Load().dev.name)
	case cfg.Strategy == DriverPool:
		return fmt.Errorf("%w: the driver's pool reserves memory before it can be granted; use the Pool strategy under a budget that processes share", errors.ErrUnsupported)
	}
	return nil
}

// Survey gives the bytes that buffers use, and the reserved bytes that Rest could not give back.
func (b *Budget) Survey() (inUse, sleepless int) {
	b.completeFrees()
	for _, a := range b.allocators() {
		if inUse += a.awakeInUse(); !a.canSleep() {
			sleepless += a.meter.Used()
		}
	}
	return inUse, sleepless
}

func (b *Budget) completeFrees() {
	if b.catchUp != nil {
		b.catchUp()
	}
}

// Shed gives back idle memory until at most keep bytes are reserved. It waits for pending memory until ctx ends.
func (b *Budget) Shed(ctx context.Context, keep int) {
	b.completeFrees()
	atOnce, cancel := context.WithCancel(ctx)
	cancel()
	for _, patience := range [...]context.Context{atOnce, ctx} {
		for _, a := range b.allocators() {
			if excess := b.meter.Used() - keep; excess > 0 && !a.asleep.Load() && a.gate.enter() {
				// What cannot be given back now is asked for again.
				_, _ = a.releases.Retry(), a.trim(patience, max(a.meter.Used()-excess, 0))
				a.exit()
			}
		}
	}
}

// askKeeper has the keeper of a's budget look for what a shortage lacks, unless that would not help or is not needed.
func (r *retrier) askKeeper(a *Allocator, short *pool.Shortage) Answer {
	b := a.cfg.Budget
	if !b.Shared() {
		return NotAsked
	}
	shared := b.sharing.Load()
	if short.Refusal != nil || a.atOwnLimit(r.request.of(a), short) {
		r.closeWant()
		return NotAsked
	}
	live, _ := r.request.totals(a)
	for _, member := range b.allocators() {
		live += member.awakeInUse()
	}
	granted := shared.grant.Bytes()
	total := max(granted+short.Lack, live)
	if short.WorthWaiting() && time.Since(r.started) < min(ownWorkPatience, a.cfg.MaxWait/2) {
		total = live // The member's own pending memory may do for the rest.
	}
	switch own := b.meter.OwnLimit(); {
	case own > 0 && total > own:
		r.closeWant()
		return NotAsked
	case r.granted != r.request.granted(): // The shortage is out of date.
		return Met
	case total <= granted:
		if r.wantOf == b {
			r.want.Ask(total)
		}
		return NotAsked
	}
	if r.wantOf != b {
		r.closeWant()
		r.want, r.wantOf = shared.keeper.NewWant(false), b
	}
	if total <= b.meter.Limit() {
		return r.want.Ask(total)
	}
	// Only the member's own frees can help. A keeper that knows of the wait can still tell if it is part of a deadlock.
	if r.blocking {
		if answer := r.want.Ask(total); answer >= Deadlocked {
			return answer
		}
	}
	return NotAsked
}

// granted changes when a grant that the request draws on does.
func (request demands) granted() (sum int) {
	for _, d := range request {
		if b := d.from.cfg.Budget; b.Shared() {
			sum += b.sharing.Load().grant.Bytes()
		}
	}
	return sum
}

func (r *retrier) closeWant() {
	if r.want != nil {
		r.want.Close()
		r.want, r.wantOf = nil, nil
	}
}

// explain adds a keeper's refusal to an out-of-memory error.
func (answer Answer) explain(err error) error {
	switch answer {
	case Deadlocked:
		return fmt.Errorf("%w; it and another member each hold memory and wait for more, so this request was refused", err)
	case Left:
		return fmt.Errorf("%w; the member is %w, and gets no more grants", err, ErrClosed)
	}
	return err
}
