package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/quota"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Allocator hands out buffers of one kind.
type Allocator struct {
	dev    *Device
	slot   int // in Device.allocators and Stream.shards
	serial int // how many the device had made before it; slots are reused
	cfg    Config
	role   role

	strategy strategy
	path     string
	shared   *shard      // for every buffer that is not from the arena of a stream or a graph
	asleep   atomic.Bool // set under mu
	evict    atomic.Pointer[func(requested, lack int) bool]

	_        [cacheLine]byte // the fields above are read on the fast path; those below are written
	gate     gate
	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	meter    quota.Meter
	account  quota.Account
	releases backlog.Backlog
	queue    waitQueue
	sleep    sleepState
	trimming atomic.Bool // a goroutine is trimming down to a lowered limit
	inGraphs atomic.Bool // a graph may keep some of its memory, so Close must search them all

	lastFailure atomic.Pointer[OutOfMemory]

	reason string // why the path is not a better one; never changes

	closing  lockrank.Mutex[lockrank.AllocatorClose] // held through close
	finished bool                                    // under closing

	mu          lockrank.Mutex[lockrank.Allocator]
	shards      []*shard
	active      []*shard // of shards, but never the shared one
	orphans     []*shard
	orphansLeft int   // by the last pass
	dropped     Usage // the counts of the shards that have gone
	holds       int
	failures    [BoundCount]int64
	waits       int64
}

type role uint8

const (
	roleUser     role = iota
	roleDefault       // closes only with the device
	roleInternal      // and is left out of its statistics too
)

// NewAllocator makes an allocator.
func (d *Device) NewAllocator(cfg Config) (*Allocator, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	if err := errors.Join(cfg.check(), cfg.Budget.admit(d, &cfg), d.latch.Err()); err != nil {
		return nil, err
	}
	if cfg.Kind == driver.Managed && cfg.Resource == nil {
		if err := d.drv.Supports(driver.FeatureManagedMemory); err != nil {
			return nil, err
		}
	}
	a := d.blankAllocator(cfg, roleUser)
	var err error
	switch {
	case cfg.Shareable:
		err = a.useShareable()
	case cfg.Strategy == DriverPool:
		err = a.useDriverPool()
	case cfg.Strategy == Direct:
		a.useDirect()
	default:
		err = a.usePool()
	}
	if err != nil {
		a.cancel()
		return nil, err
	}
	d.register(a)
	a.shared.updateObservation()
	if cfg.Budget != nil {
		cfg.Budget.join(a)
	}
	if err := a.reserve(); err != nil {
		return nil, errors.Join(err, a.close())
	}
	return a, nil
}

// NewInternalPool makes a pool for the library's own use. Statistics and observers leave it out, and it closes with
// the device.
func (d *Device) NewInternalPool(name string, kind driver.Kind) *Allocator {
	return d.builtinPool(name, kind, roleInternal)
}

func (d *Device) builtinPool(name string, kind driver.Kind, r role) *Allocator {
	a := d.blankAllocator(Config{Name: name, Kind: kind}, r)
	_ = a.usePool() // Only settings can make it fail.
	d.register(a)
	return a
}

func (d *Device) blankAllocator(cfg Config, r role) *Allocator {
	if cfg.MaxWait == 0 {
		cfg.MaxWait = defaultMaxWait
	}
	if cfg.Name == "" {
		cfg.Name = cfg.Kind.String() + "-" + cfg.Strategy.String()
	}
	a := &Allocator{dev: d, cfg: cfg, role: r}
	a.gate.init()
	a.ctx, a.cancel = context.WithCancel(context.Background())
	a.meter.SetLimit(cfg.Limit)
	a.account = quota.Account{&a.meter}
	if cfg.Budget != nil {
		a.account = append(a.account, &cfg.Budget.meter)
	}
	if r != roleInternal {
		a.account = append(a.account, &d.reserved[cfg.Kind])
	}
	a.shared = &shard{alloc: a}
	a.shards = []*shard{a.shared}
	return a
}

func (d *Device) register(a *Allocator) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if a.slot = slices.Index(d.allocators, nil); a.slot < 0 {
		a.slot = len(d.allocators)
		d.allocators = append(d.allocators, nil)
	}
	d.allocators[a.slot], a.serial = a, d.nextSerial
	d.nextSerial++
}

// liveAllocators is oldest first.
func (d *Device) liveAllocators() []*Allocator {
	d.mu.Lock()
	defer d.mu.Unlock()
	live := slices.DeleteFunc(slices.Clone(d.allocators), func(a *Allocator) bool { return a == nil })
	slices.SortFunc(live, func(a, b *Allocator) int { return a.serial - b.serial })
	return live
}

func (a *Allocator) reserve() error {
	if a.cfg.Reserve == 0 {
		return nil
	}
	r, ok := a.strategy.(reserver)
	if !ok {
		return nil
	}
	if err := a.retry(a.cfg.Reserve, func() error { return r.reserve(a.cfg.Reserve) }); err != nil {
		return fmt.Errorf("reserve %s: %w", bytesize.Format(a.cfg.Reserve), err)
	}
	return nil
}

// enter keeps the allocator open until exit.
func (a *Allocator) enter() error {
	if a == nil || a.dev == nil {
		return errNoAllocator
	}
	if !a.gate.enter() {
		return a.errClosed()
	}
	return nil
}

func (a *Allocator) exit() { a.gate.exit() }

func (a *Allocator) errClosed() error {
	if a.dev.gate.isShut() {
		return errDeviceClosed
	}
	return fmt.Errorf("the allocator %q is %w", a.cfg.Name, ErrClosed)
}

// Device is nil for a nil allocator.
func (a *Allocator) Device() *Device {
	if a == nil {
		return nil
	}
	return a.dev
}

// String names the allocator in errors.
func (a *Allocator) String() string {
	if a == nil || a.dev == nil {
		return "no allocator"
	}
	noun := "allocator"
	if a.cfg.Strategy != Direct {
		noun = "pool"
	}
	return fmt.Sprintf("%s %q on %s", noun, a.cfg.Name, a.dev.name)
}

// Trim gives memory back until at most keep bytes are reserved or none is idle, waiting for the work on what was
// freed before the call.
func (a *Allocator) Trim(ctx context.Context, keep int) (released int, err error) {
	if err := a.enter(); err != nil {
		return 0, err
	}
	defer a.exit()
	if keep < 0 {
		return 0, fmt.Errorf("the bytes to keep, %d, are negative", keep)
	}
	before := a.meter.Used()
	err = errors.Join(a.trim(ctx, keep), a.releases.Retry())
	a.trimRecords()
	if err == nil && a == a.dev.defaults[driver.Pinned] {
		err = a.dev.ops.TrimStaging(ctx)
	}
	return max(before-a.meter.Used(), 0), err
}

func (a *Allocator) trim(ctx context.Context, keep int) error {
	wake := make(chan struct{}, 1)
	defer a.dev.freed.Watch(wake)()
	defer a.notifyWaiters()
	// Later frees are not waited for, or a busy allocator would keep Trim going for ever.
	earlier := a.strategy.marks()
	for {
		earlier = slices.DeleteFunc(earlier, timeline.Mark.Known)
		forecast, err := a.strategy.trim(a.meter.Used() - keep)
		if err != nil {
			return err
		}
		if len(earlier) == 0 || a.role == roleInternal { // The user freed none of an internal pool's memory.
			forecast.Marks = nil
		}
		if a.meter.Used() <= keep || !forecast.WorthWaiting() {
			return a.dev.latch.Err() // On a lost device all work looks finished, so report the loss, not success.
		}
		if err := timeline.AwaitAny(ctx, forecast.Marks, wake); err != nil {
			return err
		}
	}
}
