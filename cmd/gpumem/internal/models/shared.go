package models

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// This file has the models' part in a budget that they share with other processes.

const memberName = "models"

// leastKeeperWait applies however short MaxWait is, since even free memory takes a word from the keeper.
const leastKeeperWait = 2 * time.Second

// roomToAskFor is what the models leave of the most that they may hold. Whether other members have it is for the keeper
// to say. It needs c.placing.
func (c *Catalog) roomToAskFor() int {
	room := c.budget.Limit() - c.Status().ReservedBytes
	for _, w := range c.queue {
		if w.admitted {
			room -= w.size
		}
	}
	return room
}

// reserveShared gets an admitted waiter's memory. It needs c.placing, and lets go of it meanwhile: the keeper may have to
// put other members to sleep, or wait for their turns to end.
func (c *Catalog) reserveShared(ctx context.Context, m *model, w *waiter) (*memory, error) {
	c.placing.Unlock()
	c.setActivity(m, control.Waiting, w.size)
	bounded, cancel := context.WithTimeout(ctx, max(c.cfg.MaxWait-time.Since(w.arrival), leastKeeperWait))
	defer cancel()
	mem, err := c.awaitMemory(bounded, m.name, w.size)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		err = c.noRoom(w.size)
	}
	c.placing.Lock()
	if err != nil {
		return nil, err
	}
	return c.track(mem), nil
}

// awaitMemory is newMemory with a wait that ctx can end, which that of AllocatorConfig.Reserve is not.
func (c *Catalog) awaitMemory(ctx context.Context, model string, size int) (*memory, error) {
	s, err := c.dev.NewStream()
	if err != nil {
		return nil, err
	}
	defer s.Close()
	for {
		pool, err := c.dev.NewAllocator(gpumem.AllocatorConfig{Name: "model " + model, Shareable: true, Budget: c.budget, ChunkSize: size})
		if err != nil {
			return nil, err
		}
		whole, err := pool.AllocWait(ctx, s, size)
		if err == nil {
			err = errors.Join(whole.Free(), s.Sync(ctx))
		}
		var anchor gpumem.Buffer
		if err == nil {
			anchor, err = pool.AllocWait(ctx, s, alignment)
		}
		if err == nil && pool.Stats().Reserved == size {
			return &memory{model: model, size: size, pool: pool, anchor: anchor}, nil
		}
		if err == nil { // The chunk was idle for a moment, and a trim took it.
			err = anchor.Free()
		}
		if err := errors.Join(err, pool.Close()); err != nil {
			return nil, err
		}
	}
}

// describeBudget takes the most that the models may hold.
func (c *Catalog) describeBudget(most int) string {
	if most == c.cfg.SharedBudget {
		return "the budget is " + bytesize.Format(most)
	}
	return fmt.Sprintf("the members' guarantees leave %s of the budget of %s", bytesize.Format(most), bytesize.Format(c.cfg.SharedBudget))
}

// leaveBudget returns once the keeper can no longer call Unload. It gives back what it can while the keeper is there to hear.
func (c *Catalog) leaveBudget() error {
	if c.member == nil {
		return nil
	}
	c.unload(math.MaxInt, "unloading")
	return c.member.Close()
}
