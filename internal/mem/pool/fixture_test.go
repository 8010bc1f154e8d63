package pool

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/host"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/quota"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

const (
	mib     = bytesize.MiB
	onePage = 2 * mib
)

// fixture is a pool on the host device. When the test ends it must pass its checks and give everything back.
type fixture struct {
	*testing.T
	*Pool
	drv    driver.Device
	events *timeline.Events
	meter  quota.Meter
}

type hostSource struct{ drv driver.Device }

func (hostSource) Round(size int) int { return size }

func (s hostSource) Alloc(size int) (uintptr, func() error, error) {
	addr, err := s.drv.Alloc(driver.Host, size)
	return addr, func() error { return s.drv.Free(driver.Host, addr, size) }, err
}

// newFixture makes a chunked pool if pageSize is 0.
func newFixture(t *testing.T, pageSize, limit int) *fixture {
	f := &fixture{T: t, drv: must.Get(host.Open(host.Config{}))}
	if err := f.drv.Supports(driver.FeatureVirtualMemory); err != nil && pageSize > 0 {
		t.Skip(err)
	}
	f.events = timeline.NewEvents(f.drv)
	f.meter.SetLimit(limit)
	releases := new(backlog.Backlog)
	f.Pool = New(Config{
		Device: f.drv, Account: quota.Account{&f.meter}, Freed: new(quota.Signal), Releases: releases,
		PageSize: pageSize, Addresses: new(atomic.Int64), Source: hostSource{f.drv},
	}, new(Arena))
	t.Cleanup(func() {
		must.Pass(t, f.fault())
		f.Close()
		f.events.Trim(releases)
		must.Pass(t, errors.Join(releases.Retry(), f.drv.Close()))
		if f.meter.Used() != 0 {
			t.Errorf("%d bytes are still charged", f.meter.Used())
		}
	})
	return f
}

func (f *fixture) fault() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if pages := f.pages(); pages != nil {
		return pages.check()
	}
	f.shared.Mu.Lock()
	defer f.shared.Mu.Unlock()
	return f.shared.Check()
}

func (f *fixture) stream() *timeline.Timeline {
	handle := must.Get(f.drv.NewStream(0))
	line := timeline.New(f.events, handle)
	f.Cleanup(func() {
		if err := line.Seal(); !errors.Is(err, timeline.ErrClosed) {
			must.Pass(f, err)
		}
		must.Pass(f, errors.Join(line.Now().Await(context.Background()), f.drv.DestroyStream(handle)))
		line.Abandon()
	})
	return line
}

func (f *fixture) arena() *Arena {
	a := new(Arena)
	f.Attach(a, f.stream())
	return a
}

// stall holds back a stream's later work until resume, which waits for that work.
func (f *fixture) stall(line *timeline.Timeline) (resume func()) {
	gate := make(chan struct{})
	must.Pass(f, line.Queue(func(s driver.Stream) error { return f.drv.Run(s, func() { <-gate }) }))
	resume = sync.OnceFunc(func() {
		close(gate)
		must.Pass(f, line.Now().Await(context.Background()))
	})
	f.Cleanup(resume)
	return resume
}

func (f *fixture) alloc(a *Arena, size int) Piece {
	f.Helper()
	piece, err := f.Alloc(a, a.stream, size)
	must.Pass(f, err)
	return piece
}

func (f *fixture) shortage(a *Arena, size int) *Shortage {
	f.Helper()
	_, err := f.Alloc(a, a.stream, size)
	short, ok := errors.AsType[*Shortage](err)
	if !ok {
		f.Fatalf("got %v, want a shortage", err)
	}
	return short
}

// free releases a piece that the streams have used.
func free(piece Piece, users ...*timeline.Timeline) {
	var marks []timeline.Mark
	for _, line := range users {
		marks = append(marks, line.Now())
	}
	piece.Release(marks)
}

func (f *fixture) wantReserved(want int) {
	f.Helper()
	if got := f.meter.Used(); got != want {
		f.Errorf("%s is reserved, want %s", bytesize.Format(got), bytesize.Format(want))
	}
}
