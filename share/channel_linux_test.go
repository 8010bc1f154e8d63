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

func (r *rig) pair() (owner, client side) {
	c, s := r.attach()
	// While this one is open the client unregisters no page, which on a GPU could wait for the owner's streams.
	must.Get(c.OpenChannel(r.ctx, "spare"))
	must.Get(r.server.Accept(r.ctx))
	client = side{must.Get(c.OpenChannel(r.ctx, "pair")), s}
	return side{must.Get(r.server.Accept(r.ctx)), testdev.NewStream(r.T, r.dev)}, client
}

func TestWaitsCountSignals(t *testing.T) {
	r := newRig(t)
	owner, client := r.pair()
	if owner.Name() != "pair" {
		t.Errorf("the name is %q", owner.Name())
	}
	t.Log(owner.Path())
	r.ok(owner.Signal(owner.s))
	r.ok(client.Wait(client.s))
	r.ok(client.s.Sync(r.ctx))
	r.ok(client.Wait(client.s))
	r.wantWaiting(client.s)
	r.ok(owner.Signal(owner.s))
	r.ok(client.s.Sync(r.ctx))
}

func TestSignalsOfTwoStreamsStayInOrder(t *testing.T) {
	r := newRig(t)
	owner, client := r.pair()
	resume := testdev.Stall(t, owner.s)
	r.ok(owner.Signal(owner.s))
	r.ok(owner.Signal(r.s))
	r.ok(client.Wait(client.s))
	r.wantWaiting(client.s)
	resume()
	r.ok(client.Wait(client.s))
	r.ok(client.s.Sync(r.ctx))
}

func TestReleasedWorkIsNoResult(t *testing.T) {
	r := newRig(t)
	owner, client := r.pair()
	r.ok(client.Wait(client.s))
	r.ok(client.Signal(client.s))
	r.ok(owner.Wait(owner.s))
	r.ok(client.Close())
	r.fails(client.s.Sync(r.ctx), gpumem.ErrClosed, "never came")
	r.fails(owner.s.Sync(r.ctx), ErrPeerGone, `"pair"`)
	r.fails(owner.Signal(r.s), ErrPeerGone)
	r.ok(r.s.Sync(r.ctx))
}

func TestSignalsBeforeTheEndStillCount(t *testing.T) {
	r := newRig(t)
	owner, client := r.pair()
	resume := testdev.Stall(t, owner.s)
	r.ok(owner.Wait(owner.s))
	r.ok(client.Signal(client.s))
	r.ok(client.Signal(client.s))
	r.ok(client.s.Sync(r.ctx))
	r.ok(client.Close())
	<-owner.Done()
	resume()
	r.ok(owner.Wait(owner.s))
	r.fails(owner.Wait(owner.s), ErrPeerGone)
	r.ok(owner.s.Sync(r.ctx))
}

func TestOneClientsFaultLeavesAnotherAlone(t *testing.T) {
	r := newRig(t)
	spoiled, careless := r.pair()
	owner, client := r.pair()
	r.ok(spoiled.Wait(spoiled.s))
	r.ok(owner.Wait(owner.s))
	careless.counter(careless.layout.Signal).Store(1<<31 + 100)
	careless.counter(careless.layout.Wait).Store(100)
	r.ok(careless.lifeline.CloseWrite())
	<-spoiled.Done()
	r.wantWaiting(owner.s)
	r.ok(client.Signal(client.s))
	r.ok(owner.s.Sync(r.ctx))
	r.fails(spoiled.s.Sync(r.ctx), ErrPeerGone)
}

func TestStreamsAreReleasedWhateverADeadClientLeftInItsCounter(t *testing.T) {
	r := newRig(t)
	client := r.raw()
	r.ok(client.send(request{Op: opChannel}))
	files := must.Get(client.receiveReply()).files
	owner, s := must.Get(r.server.Accept(r.ctx)), testdev.NewStream(t, r.dev)
	resume := testdev.Stall(t, s)
	r.ok(owner.Wait(s))
	r.ok(owner.Wait(s))
	owner.counter(owner.layout.Wait).Store(1<<31 + 1) // ahead of the second wait, and behind the first
	closeAll(files)
	<-owner.Done()
	resume()
	r.awaitStats(Stats{Clients: 1})
}

func TestCountersWrap(t *testing.T) {
	r := newRig(t)
	owner, client := r.pair()
	const start = 1<<32 - 2
	owner.signals, client.waits = start, start
	owner.counter(owner.layout.Signal).Store(start)
	for range 3 {
		r.ok(client.Wait(client.s))
		r.wantWaiting(client.s)
		r.ok(owner.Signal(owner.s))
		r.ok(client.s.Sync(r.ctx))
	}
	r.ok(client.Wait(client.s))
	r.ok(r.server.Close())
	r.fails(client.s.Sync(r.ctx), ErrPeerGone)
	_, err := r.server.Accept(context.Background())
	r.fails(err, gpumem.ErrClosed)
}
