package userbuf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/format/display"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/sys/callargs"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
)

var (
	errNoPool = errors.New("the pool is nil; get one from New")
	errClosed = fmt.Errorf("the pool is %w", gpumem.ErrClosed)
)

// Config describes a pool. All ranks must give the same.
type Config struct {
	// BufferSize is the bytes of each slot, and so the most that one acquire can ask for.
	BufferSize int
	// MinSlots is the slots to make at once. By default it is up to eight small ones, or one large one.
	MinSlots int
	// MaxSlots is the most slots; 0 is no limit.
	MaxSlots int
	// Comm, a communicator of the same ranks and device, makes the pool of NCCL windows. Close it after the pool.
	// Without one the pool is multicast memory.
	Comm *nccl.Comm
	// Multicast is the settings of the multicast memory.
	Multicast []multicast.Option
	// Checked has the ranks compare every acquire and collective, so that one which has drifted is named in a
	// group.ErrMismatch on all of them. Each such call then costs a barrier of the group.
	Checked bool

	_ [0]func()
}

func (c Config) check(g *group.Group) error {
	comm := c.Comm.Info()
	switch {
	case c.BufferSize < 1:
		return fmt.Errorf("BufferSize is %d; it must be at least 1", c.BufferSize)
	case c.MinSlots < 0 || c.MaxSlots < 0:
		return fmt.Errorf("MinSlots is %d and MaxSlots is %d; neither may be negative", c.MinSlots, c.MaxSlots)
	case c.MaxSlots > 0 && c.MinSlots > c.MaxSlots:
		return fmt.Errorf("a MinSlots of %d is above the MaxSlots of %d", c.MinSlots, c.MaxSlots)
	case c.BufferSize > core.MaxSize || c.MinSlots > core.MaxSize/pitchOf(c.BufferSize):
		return fmt.Errorf("slots of %d bytes, with a MinSlots of %d, are more than a process can hold", c.BufferSize, c.MinSlots)
	case c.Comm != nil && len(c.Multicast) > 0:
		return errors.New("both Comm and Multicast are set; a pool has one back end")
	case c.Comm != nil && (comm.Rank != g.Rank() || comm.Size != g.Size()):
		return fmt.Errorf("this is %v in the group, but rank %d of %d in Comm; make Comm from that group", g, comm.Rank, comm.Size)
	}
	return nil
}

func (c Config) describe() string {
	return fmt.Sprintf("BufferSize %d, MinSlots %d, MaxSlots %d, Checked %t, NCCL %t", c.BufferSize, c.MinSlots, c.MaxSlots, c.Checked, c.Comm != nil)
}

// Pool is one rank's handle on a pool. Any goroutine may call its methods.
type Pool struct {
	cfg       Config
	pitch     int
	group     *ranks.Group // its own, so that its calls never mix with the user's
	dev       *core.Device
	windows   *gpumem.Allocator // of NCCL's memory, if that is the back end
	slotTable *core.SlotTable
	// slabs is sorted by address, and replaced as a whole so that lookups never wait for growth. It is nil once closed.
	slabs atomic.Pointer[[]*slab]

	sem       chan struct{} // a lock for the fields below
	slots     []slotState
	unhookDev func()
	unhookJob func()
}

type slotState struct {
	slab *slab
	// exposed means that other ranks may reach the slot outside a collective, until the next barrier after its release.
	exposed bool
}

// New makes a pool for g's ranks, each on its own dev. It is collective: if it fails on one rank it fails on all.
// Close the pool before g and dev.
func New(ctx context.Context, g *group.Group, dev *gpumem.Device, cfg Config) (*Pool, error) {
	const operation = "new pool"
	p := &Pool{cfg: cfg, dev: (*core.Device)(dev), sem: make(chan struct{}, 1), unhookDev: func() {}, unhookJob: func() {}}
	invalid := cfg.check(g)
	if invalid == nil {
		if invalid = p.dev.Enter(); invalid == nil {
			defer p.dev.Exit()
		}
	}
	var err error
	if p.group, err = (*ranks.Group)(g).Split(ctx, ranks.Choice{}, invalid); err != nil {
		return nil, fail(operation, err)
	}
	p.sem <- struct{}{}
	defer p.unlock()
	if err := p.open(ctx); err != nil {
		_ = p.release(ctx) // The first error is the cause.
		return nil, fail(operation, err)
	}
	return p, nil
}

func (p *Pool) open(ctx context.Context) error {
	p.pitch, p.slotTable = pitchOf(p.cfg.BufferSize), p.dev.NewSlotTable()
	p.slabs.Store(new([]*slab))
	// Before any slab's callback, so that streams are marked before their waits are released.
	unhook, err := p.group.OnFailure(p.slotTable.Fail)
	if err != nil {
		return err
	}
	p.unhookJob = unhook
	if err := p.group.Same(ctx, "userbuf config", p.cfg.describe(), p.openWindows()); err != nil {
		return err
	}
	if p.cfg.MinSlots > 0 {
		return p.addSlab(ctx, p.cfg.MinSlots)
	}
	return p.grow(ctx)
}

// Comm is [Config.Comm]. The multicast back end has none: see [Slot.Memory].
func (p *Pool) Comm() *nccl.Comm {
	if p == nil {
		return nil
	}
	return p.cfg.Comm
}

// Stats describes a pool at one moment.
type Stats struct {
	// Path is how the newest slots are shared: "multicast switch", "multicast peer", "nccl window" or "nccl buffer".
	// More may be added. Reason says why it is not the back end's best.
	Path, Reason string
	Slots        int
	// InUse is the slots that have been acquired and not freed.
	InUse int

	_ [0]func()
}

// String is one line.
func (s Stats) String() string {
	return fmt.Sprintf("%d of %d slots in use, path %s", s.InUse, s.Slots, display.WithReason(s.Path, s.Reason))
}

// Stats waits for nothing. It is the zero value once the pool is closed.
func (p *Pool) Stats() Stats {
	slabs, err := p.table()
	if err != nil {
		return Stats{}
	}
	stats := Stats{InUse: p.slotTable.Counts().InUse}
	for _, sl := range slabs {
		if end := sl.first + sl.count; end > stats.Slots {
			stats.Slots = end
			stats.Path, stats.Reason = sl.path()
		}
	}
	return stats
}

func (p *Pool) table() ([]*slab, error) {
	if p == nil || p.slotTable == nil {
		return nil, errNoPool
	}
	if slabs := p.slabs.Load(); slabs != nil {
		return *slabs, nil
	}
	return nil, errClosed
}

// lock takes p.sem. It checks ctx only if it has to wait, so that a deadline cannot fail an uncontended call on one
// rank and not on another.
func (p *Pool) lock(ctx context.Context) error {
	_, err := p.table()
	if err = cmp.Or(err, callargs.CheckContext(ctx)); err != nil {
		return err
	}
	select {
	case p.sem <- struct{}{}:
	default:
		select {
		case p.sem <- struct{}{}:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	if _, err = p.table(); err != nil {
		p.unlock()
	}
	return err
}

func (p *Pool) unlock() { <-p.sem }

// compare gives every rank an error if one has, or if their descriptions of a call differ.
func (p *Pool) compare(ctx context.Context, description string, invalid error) error {
	return p.group.Same(ctx, "userbuf call", description, invalid)
}

func (p *Pool) compareIfChecked(ctx context.Context, description string, invalid error) error {
	if p.cfg.Checked {
		return p.compare(ctx, description, invalid)
	}
	return invalid
}

// coordinator is the memory on which all the pool's collectives are queued, so that they have one order and one set of limits.
// It is nil over NCCL, and once the pool has closed.
func (p *Pool) coordinator() *multicast.Memory {
	slabs, _ := p.table()
	for _, sl := range slabs {
		if sl.first == 0 {
			return sl.memory
		}
	}
	return nil
}

func (p *Pool) checkStream(s *core.Stream) error {
	if err := s.Check(); err != nil {
		return err
	}
	if s.Device() != p.dev {
		return fmt.Errorf("the stream belongs to another device than the pool's %s", p.dev.Info().Name())
	}
	return nil
}

func fail(operation string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("gpumem: userbuf %s: %w", operation, err)
}
