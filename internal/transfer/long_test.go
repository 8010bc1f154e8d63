package transfer_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

var longSize = defaults.ColdAbove + 3*mib + 5

func TestLongTransfersCompeteForSlots(t *testing.T) {
	r, want := newCopier(t), testkit.Noise(longSize+1, 1)[1:]
	var all errgroup.Group
	for range 3 {
		r := r.onNewStream()
		b := r.View(r.Alloc(gpumem.GPU, longSize+3), 3, longSize)
		all.Go(func() error { return roundTrip(r, b, make([]byte, longSize+7)[7:], want) })
	}
	r.OK(all.Wait())
}

func TestLongDownloadsThatEndEarlyReturnTheirSlots(t *testing.T) {
	r, driver := wrappedCopier(t)
	want, got := testkit.Noise(longSize, 1), make([]byte, longSize)
	b := r.Alloc(gpumem.GPU, longSize)
	r.OK(r.upload(b, want))
	broken := errors.New("broken")
	// Were a slot lost each time, the stream would have none left.
	for round := range 2 * (defaults.StreamSlots + 1) {
		var copies atomic.Int32
		ctx, cancel := context.WithCancel(r.Ctx)
		driver.FailWhen(func(method string) error {
			switch {
			case method != "Copy" || copies.Add(1) != 4:
			case round%2 == 0:
				return broken
			default:
				cancel()
			}
			return nil
		})
		r.Is(copier{testdev.Rig{TB: t, Ctx: ctx, S: r.S}}.download(got, b), [...]error{broken, context.Canceled}[round%2])
		cancel()
	}
	driver.FailWhen(nil)
	r.Holds(b, want)
}
