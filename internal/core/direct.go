package core

import (
	"errors"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// direct is the Direct strategy. Wrapped memory is freed through it too.
type direct struct {
	deferred
	source pool.Source
}

func (a *Allocator) useDirect() {
	a.path = "one driver allocation for each buffer"
	if a.cfg.Resource != nil {
		a.path = "one region of a resource for each buffer"
	}
	a.strategy = &direct{deferred: deferred{owner: a}, source: a.source()}
}

func (d *direct) alloc(_ *shard, _ *Stream, size int) (memory, error) {
	finished := d.finished.Load()
	account, rounded := d.owner.account, d.source.Round(size)
	if !account.Charge(rounded) {
		return memory{}, &pool.Shortage{Forecast: d.forecastSince(finished), Lack: rounded - account.Room()}
	}
	addr, release, err := d.source.Alloc(rounded)
	if err != nil {
		account.Refund(rounded)
		if errors.Is(err, driver.ErrOutOfMemory) {
			err = &pool.Shortage{Forecast: d.forecastSince(finished), Lack: rounded, Refusal: err}
		}
		return memory{}, err
	}
	account.Confirm()
	return memory{addr: addr, size: size, release: func() error {
		err := release()
		if err == nil {
			account.Refund(rounded)
		}
		return err
	}}, nil
}

func (d *direct) free(m memory, marks []timeline.Mark) {
	if m.release != nil {
		d.after(marks, d.owner.space(&m), func() { d.owner.releases.Do(m.release) })
	}
}

func (d *direct) trim(int) (pool.Forecast, error) { return d.forecast(), nil }
