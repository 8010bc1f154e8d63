package observe_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestObserverSeesEachStepInOrder(t *testing.T) {
	testdev.NeedLinux(t, "growth in place")
	r := newWorkload(t)
	var got []string
	detach := must.Get((*core.Device)(r.Dev).Observe(core.Observer{
		See: func(c core.Change) {
			got = append(got, fmt.Sprint([]string{"+", "-", "=", "!"}[c.Op], c.Allocation.Size))
		},
		Release: func(b *core.Allocation, marks []timeline.Mark) []timeline.Mark {
			got = append(got, fmt.Sprint("released", b.Size))
			return marks
		},
	}))
	b := must.Get(r.serveRequest(1).Resize(r.S, 2))
	release := must.Get(b.Hold())
	must.Pass(t, b.Free())
	b = must.Get(r.pool.Alloc(r.S, 3, gpumem.WithMaxSize(mib)))
	release()
	b = must.Get(must.Get(b.Resize(r.S, 5)).Resize(r.S, 4))
	detach()
	must.Pass(t, b.Free())
	if want := strings.Fields("+1 +2 -1 released1 +3 -2 released2 -3 +5 -5 +4"); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestObserverCanRefuseEveryKindOfRequest(t *testing.T) {
	testdev.NeedLinux(t, "growth in place")
	r := newWorkload(t)
	moving, growing := keep(t, r.serveRequest(1)), keep(t, must.Get(r.pool.Alloc(r.S, 1, gpumem.WithMaxSize(mib))))
	must.Pass(t, r.serveRequest(kib).Free())
	detach := must.Get((*core.Device)(r.Dev).Observe(core.Observer{Refuse: func(*core.Allocator, int) error { return errors.New("on purpose") }}))
	requests := []func() (gpumem.Buffer, error){
		func() (gpumem.Buffer, error) { return r.pool.Alloc(r.S, kib) },
		func() (gpumem.Buffer, error) { return r.pool.AllocWait(t.Context(), r.S, kib) },
		func() (gpumem.Buffer, error) { return moving.Resize(r.S, kib) },
		func() (gpumem.Buffer, error) { return growing.Resize(r.S, kib) },
	}
	for i, request := range requests {
		if _, err := request(); !errors.Is(err, gpumem.ErrOutOfMemory) || !strings.Contains(err.Error(), "on purpose") {
			t.Errorf("request %d gave %v", i, err)
		}
	}
	detach()
	for _, request := range requests {
		keep(t, must.Get(request()))
	}
	if failures := r.pool.Stats().Failures; failures != 4 {
		t.Errorf("%d failures were counted", failures)
	}
}
