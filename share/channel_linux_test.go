package share

import (
	"context"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// side is one end of a channel with a stream for it.
type side struct {
	*Channel
	s *gpumem.Stream
}

func (r *sharer) pair() (owner, client side) {
	c, s := r.attach()
	// While this one is open the client unregisters no page, which on a GPU could wait for the owner's streams.
	must.Get(c.OpenChannel(r.Ctx, "spare"))
	must.Get(r.server.Accept(r.Ctx))
	client = side{must.Get(c.OpenChannel(r.Ctx, "pair")), s}
	return side{must.Get(r.server.Accept(r.Ctx)), r.NewStream()}, client
}

func TestWaitsCountSignals(t *testing.T) {
	r := newSharer(t)
	owner, client := r.pair()
	if owner.Name() != "pair" {
		t.Errorf("the name is %q", owner.Name())
	}
	t.Log(owner.Path())
	r.OK(owner.Signal(owner.s))
	r.OK(client.Wait(client.s))
	r.OK(client.s.Sync(r.Ctx))
	r.OK(client.Wait(client.s))
	r.StillWaits(client.s)
	r.OK(owner.Signal(owner.s))
	r.OK(client.s.Sync(r.Ctx))
}

func TestSignalsOfTwoStreamsStayInOrder(t *testing.T) {
	r := newSharer(t)
	owner, client := r.pair()
	resume := testdev.Stall(t, owner.s)
	r.OK(owner.Signal(owner.s))
	r.OK(owner.Signal(r.S))
	r.OK(client.Wait(client.s))
	r.StillWaits(client.s)
	resume()
	r.OK(client.Wait(client.s))
	r.OK(client.s.Sync(r.Ctx))
}

func TestReleasedWorkIsNoResult(t *testing.T) {
	r := newSharer(t)
	owner, client := r.pair()
	r.OK(client.Wait(client.s))
	r.OK(client.Signal(client.s))
	r.OK(owner.Wait(owner.s))
	r.OK(client.Close())
	r.Fails(client.s.Sync(r.Ctx), gpumem.ErrClosed, "never came")
	r.Fails(owner.s.Sync(r.Ctx), ErrPeerGone, `"pair"`)
	r.Fails(owner.Signal(r.S), ErrPeerGone)
	r.OK(r.S.Sync(r.Ctx))
}

func TestSignalsBeforeTheEndStillCount(t *testing.T) {
	r := newSharer(t)
	owner, client := r.pair()
	resume := testdev.Stall(t, owner.s)
	r.OK(owner.Wait(owner.s))
	r.OK(client.Signal(client.s))
	r.OK(client.Signal(client.s))
	r.OK(client.s.Sync(r.Ctx))
	r.OK(client.Close())
	<-owner.Done()
	resume()
	r.OK(owner.Wait(owner.s))
	r.Fails(owner.Wait(owner.s), ErrPeerGone)
	r.OK(owner.s.Sync(r.Ctx))
}

func TestOneClientsFaultLeavesAnotherAlone(t *testing.T) {
	r := newSharer(t)
	spoiled, careless := r.pair()
	owner, client := r.pair()
	r.OK(spoiled.Wait(spoiled.s))
	r.OK(owner.Wait(owner.s))
	careless.counter(careless.layout.Signal).Store(1<<31 + 100)
	careless.counter(careless.layout.Wait).Store(100)
	r.OK(careless.lifeline.CloseWrite())
	<-spoiled.Done()
	r.StillWaits(owner.s)
	r.OK(client.Signal(client.s))
	r.OK(owner.s.Sync(r.Ctx))
	r.Fails(spoiled.s.Sync(r.Ctx), ErrPeerGone)
}

func TestStreamsAreReleasedWhateverADeadClientLeftInItsCounter(t *testing.T) {
	r := newSharer(t)
	client := r.raw()
	r.OK(client.send(request{Op: opChannel}))
	files := must.Get(client.receiveReply()).files
	owner, s := must.Get(r.server.Accept(r.Ctx)), r.NewStream()
	resume := testdev.Stall(t, s)
	r.OK(owner.Wait(s))
	r.OK(owner.Wait(s))
	owner.counter(owner.layout.Wait).Store(1<<31 + 1) // ahead of the second wait, and behind the first
	closeAll(files)
	<-owner.Done()
	resume()
	r.awaitStats(Stats{Clients: 1})
}

func TestCountersWrap(t *testing.T) {
	r := newSharer(t)
	owner, client := r.pair()
	const start = 1<<32 - 2
	owner.signals, client.waits = start, start
	owner.counter(owner.layout.Signal).Store(start)
	for range 3 {
		r.OK(client.Wait(client.s))
		r.StillWaits(client.s)
		r.OK(owner.Signal(owner.s))
		r.OK(client.s.Sync(r.Ctx))
	}
	r.OK(client.Wait(client.s))
	r.OK(r.server.Close())
	r.Fails(client.s.Sync(r.Ctx), ErrPeerGone)
	_, err := r.server.Accept(context.Background())
	r.Fails(err, gpumem.ErrClosed)
}
