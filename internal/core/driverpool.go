package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
	"github.com/gpumem/gpumem/internal/sys/prune"
)

// driverPool is the DriverPool strategy. The driver decides how much to reserve, so a limit is kept by looking
// after each allocation and undoing one that went over.
type driverPool struct {
	deferred
	drv     driver.Pools
	handle  driver.Pool
	service *timeline.Timeline // frees what its own stream cannot

	accounting lockrank.Mutex[lockrank.DriverPool]
	charged    int
	lastFrees  map[*timeline.Timeline]uint64
	passes     prune.Schedule
	closed     bool
}

func (a *Allocator) useDriverPool() error {
	d := a.dev
	if err := d.drv.Supports(driver.FeatureDriverPool); err != nil {
		return err
	}
	handle, err := d.drv.Optional().NewPool()
	if err != nil {
		return err
	}
	service, err := d.drv.NewStream(0)
	if err != nil {
		d.releases.Do(func() error { return d.drv.Optional().DestroyPool(handle) })
		return err
	}
	a.path = "the driver's stream-ordered pool"
	a.strategy = &driverPool{
		deferred: deferred{owner: a}, drv: d.drv.Optional().Pools, handle: handle,
		service: timeline.New(d.fences, service), lastFrees: map[*timeline.Timeline]uint64{},
	}
	return nil
}

func (p *driverPool) alloc(_ *shard, s *Stream, size int) (memory, error) {
	m, err := p.allocOn(s.timeline, size)
	var short *pool.Shortage
	if errors.As(err, &short) {
		// What the pool has cached may be all that is in the way.
		var forecast pool.Forecast
		if forecast, err = p.trim(MaxSize); err != nil {
			return memory{}, err
		}
		if m, err = p.allocOn(s.timeline, size); errors.As(err, &short) {
			short.Forecast = forecast
			_, _ = p.trim(MaxSize) // Only undoes the attempt, whose error matters more.
		}
	}
	if errors.Is(err, ErrCapturing) {
		err = fmt.Errorf("%w, where the driver's pool cannot allocate; use the Pool strategy, or allocate first", err)
	}
	m.home = s
	return m, err
}

func (p *driverPool) allocOn(line *timeline.Timeline, size int) (m memory, err error) {
	a := p.owner
	if lack := a.usage().InUse + size - a.account.Limit(); lack > 0 {
		return memory{}, &pool.Shortage{Lack: lack}
	}
	err = line.QueueUncaptured(func(s driver.Stream) (err error) {
		m.addr, err = p.drv.PoolAlloc(p.handle, s, size)
		return err
	})
	if errors.Is(err, driver.ErrOutOfMemory) {
		return memory{}, &pool.Shortage{Lack: size, Refusal: err}
	}
	if err != nil {
		return memory{}, err
	}
	m.size, m.ready = size, line.Ticket()
	if err := p.account(); err != nil {
		p.freeAfter(m, line, nil)
		return memory{}, err
	}
	return m, nil
}

// account brings the meters up to date with the driver's count.
func (p *driverPool) account() error {
	p.accounting.Lock()
	defer p.accounting.Unlock()
	usage, err := p.drv.PoolUsage(p.handle)
	if err != nil {
		return err
	}
	account, more := p.owner.account, usage.Reserved-p.charged
	if more <= 0 {
		account.Refund(-more)
	} else if !account.Charge(more) {
		return &pool.Shortage{Lack: more - account.Room()}
	}
	account.Confirm()
	p.charged = usage.Reserved
	return nil
}

func (p *driverPool) free(m memory, marks []timeline.Mark) { p.freeAfter(m, m.home.timeline, marks) }

func (p *driverPool) freeAfter(m memory, home *timeline.Timeline, marks []timeline.Mark) {
	foreign := slices.ContainsFunc(marks, func(mark timeline.Mark) bool { return mark.Timeline != home && !mark.Poll() })
	if !foreign && p.freeOn(home, m) == nil {
		return
	}
	marks = append(marks, timeline.Mark{Timeline: home, Ticket: m.ready})
	p.after(marks, p.owner.space(&m), func() {
		release := func() error { return p.freeOn(p.service, m) }
		if tryThrice(release) != nil {
			p.owner.releases.Add(release)
		}
	})
}

func (p *driverPool) freeOn(line *timeline.Timeline, m memory) error {
	queue := line.QueueUncaptured
	if line == p.service {
		queue = line.Queue // It never captures, and a lost device would refuse the question.
	}
	if err := queue(func(s driver.Stream) error { return p.drv.PoolFree(p.handle, s, m.addr) }); err != nil {
		return err
	}
	p.accounting.Lock()
	defer p.accounting.Unlock()
	if _, seen := p.lastFrees[line]; !seen && p.passes.Due(len(p.lastFrees)) {
		p.lastFrees = prune.Map(&p.passes, p.lastFrees, func(other *timeline.Timeline, _ uint64) bool { return other.Ended() })
	}
	p.lastFrees[line] = line.Ticket()
	return nil
}

func (p *driverPool) queuedFrees() (marks []timeline.Mark) {
	p.accounting.Lock()
	defer p.accounting.Unlock()
	for line, ticket := range p.lastFrees {
		marks = append(marks, timeline.Mark{Timeline: line, Ticket: ticket})
	}
	return slices.DeleteFunc(marks, timeline.Mark.Known)
}

func (p *driverPool) marks() []timeline.Mark { return append(p.deferred.marks(), p.queuedFrees()...) }

func (p *driverPool) trim(size int) (pool.Forecast, error) {
	forecast := p.forecast()
	// Even an idle stream takes a moment to reach a free, and the driver trims only what it has seen finish.
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Millisecond)
	defer cancel()
	busy := slices.DeleteFunc(p.queuedFrees(), func(m timeline.Mark) bool { return m.Poll() || m.Await(ctx) == nil })
	if err := p.drv.TrimPool(p.handle, max(p.owner.meter.Used()-max(size, 0), 0)); err != nil {
		return forecast, err
	}
	if err := p.account(); err != nil && !errors.Is(err, driver.ErrOutOfMemory) {
		return forecast, err
	}
	if len(busy) > 0 {
		forecast.Marks = append(forecast.Marks, busy...)
		forecast.Pending = max(forecast.Pending, p.owner.meter.Used()-p.owner.usage().InUse)
	}
	return forecast, nil
}

func (p *driverPool) reserve(size int) error {
	m, err := p.allocOn(p.service, size)
	if err != nil {
		return err
	}
	p.freeAfter(m, p.service, nil)
	if err := p.service.Sync(context.Background()); err != nil {
		return fmt.Errorf("warm the pool with %s: %w", bytesize.Format(size), err)
	}
	return nil
}

func (p *driverPool) close() {
	if p.closed {
		return
	}
	p.closed = true
	p.deferred.close()
	releases := &p.owner.releases
	_ = releases.Retry() // Frees that failed; what fails again is reported with the rest.
	releases.Do(p.endService)
	releases.Do(func() error { return p.drv.DestroyPool(p.handle) })
	p.owner.account.Refund(p.charged)
}

// endService seals the stream first, so that a free which is tried again later cannot name a dead handle.
func (p *driverPool) endService() error {
	if err := p.service.Seal(); err != nil && !errors.Is(err, ErrClosed) {
		return err
	}
	if err := AwaitAll(append(p.queuedFrees(), p.service.Now())); err != nil {
		return err
	}
	p.service.Abandon()
	return p.owner.dev.drv.DestroyStream(driver.Stream(p.service.Handle()))
}
