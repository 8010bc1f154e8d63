package faults

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testnorm"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/userbuf"
)

// fromText restores an injected fault that has crossed a socket.
func fromText(err error) error {
	if err != nil && strings.Contains(err.Error(), faulty.ErrInjected.Error()) {
		return fmt.Errorf("%w: %w", faulty.ErrInjected, err)
	}
	return err
}

// pair runs a script as rank 0 on the swept device, and as rank 1 on a sound one. A rank that stops fails the group.
// Neither may stop for any other reason than the fault.
func pair(peerName string, peerOptions testdev.Options, script func(*session, *group.Group)) func(*session) {
	return func(r *session) {
		peer := (*gpumem.Device)(must(testdev.OpenCore(peerName, peerOptions)))
		r.atEnd(peer.Close)
		groups, sessions := r.join(2), []*session{newSession(r.Ctx, r.Dev, r.S), newSession(r.Ctx, peer, must(peer.NewStream()))}
		errs := together(2, func(rank int) {
			err := attempt(func() { script(sessions[rank], groups[rank]) })
			if err == nil {
				err = groups[rank].Barrier(r.Ctx)
			}
			if err != nil {
				groups[rank].Fail(err)
			}
			check(fromText(errors.Join(err, sessions[rank].end())))
		})
		for _, err := range errs {
			if !errors.Is(err, faulty.ErrInjected) {
				check(err)
			}
		}
		check(errors.Join(errs...))
	}
}

func sweepOnHost(t *testing.T, script func(*session, *group.Group)) {
	t.Helper()
	testdev.NeedLinux(t, "these features")
	testdev.SweepWith(t, "host", testdev.Options{}, nil, scenario(t, pair("host", testdev.Options{}, script)))
}

// sum has each rank contribute its number plus one.
func (r *session) sum(g *group.Group, x gpumem.Tensor, reduce func() error) {
	check(gpumem.Fill(r.S, x, float32(g.Rank()+1)))
	check(reduce())
	got := make([]float32, x.Len())
	check(gpumem.Download(r.Ctx, r.S, got, x))
	check(expect(slices.Min(got) == 3 && slices.Max(got) == 3, "the sum is wrong"))
}

func TestSweepMulticast(t *testing.T) {
	sweepOnHost(t, func(r *session, g *group.Group) {
		m := must(multicast.Alloc(r.Ctx, g, r.Dev, 64, multicast.WithPath(multicast.Peer)))
		r.atEnd(func() error { return m.Close(r.Ctx) })
		check(m.Resize(r.Ctx, 4*mib))
		x := must(multicast.TensorAt(must(m.Local()), dtype.Uint8, 0, 2, 16))
		check(x.Buffer().Fill(r.S, byte(g.Rank()+1)))
		check(m.AllGather(r.S, x))
		check(r.holds(r.S, x.Buffer(), slices.Concat(same(1, 16), same(2, 16))))
		check(x.Buffer().Fill(r.S, byte(g.Rank()+5)))
		check(m.Broadcast(r.S, x, 1))
		check(m.Signal(r.S, 1-g.Rank()))
		check(m.Wait(r.S, 1-g.Rank()))
		check(r.holds(r.S, must(must(m.Peer(0)).Slice(0, 32)), same(6, 32)))
		check(errors.Join(errOf(m.PeerTable()), errOf(m.PadTable())))
	})
}

func sumInAGraph(r *session, g *group.Group) {
	m, x, err := multicast.AllocTensor(r.Ctx, g, r.Dev, dtype.Float32, []int{8}, multicast.WithPath(multicast.Peer))
	check(err)
	r.atEnd(func() error { return m.Close(r.Ctx) })
	graph := r.capture(func() { check(m.AllReduce(r.S, x)); check(m.Barrier(r.S)) })
	r.sum(g, x, func() error { return graph.Launch(r.S) })
	r.sum(g, x, func() error { return m.AllReduce(r.S, x) })
}

// The stand-in's ranks wait by flags, and launch together.
func TestSweepSumInAGraph(t *testing.T) {
	t.Run("host", func(t *testing.T) { sweepOnHost(t, sumInAGraph) })
	t.Run("standin", func(t *testing.T) {
		lib := standin.New(t, standin.Config{GPUs: 2})
		sweepStandIn(t, lib, pair("cuda:1", testdev.Options{Library: lib.Path}, sumInAGraph))
	})
}

func TestSweepNormOfUserBuffersInAGraph(t *testing.T) {
	c := testnorm.Case{Elem: dtype.BFloat16, Ranks: 2, Tokens: 3, Hidden: 8}
	sweepOnHost(t, func(r *session, g *group.Group) {
		p := must(userbuf.New(r.Ctx, g, r.Dev, userbuf.Config{BufferSize: kib, MinSlots: 2}))
		r.atEnd(func() error { return p.Close(r.Ctx) })
		holding := func(data []byte, dims ...int) gpumem.Tensor {
			x := r.keep(must(r.S.NewTensor(c.Elem, dims...)))
			r.Write(x.Buffer(), data)
			return x
		}
		own, residual := holding(c.X(g.Rank()), c.Tokens, c.Hidden), holding(c.Residual(), c.Tokens, c.Hidden)
		norm := multicast.Norm{Weight: holding(c.Weight(), c.Hidden), Residual: residual, Epsilon: testnorm.Epsilon}
		graph := r.capture(func() {
			x := must(p.AcquireTensor(r.Ctx, r.S, c.Elem, c.Tokens, c.Hidden))
			defer x.Free()
			out := must(p.AcquireTensor(r.Ctx, r.S, c.Elem, c.Tokens, c.Hidden))
			defer out.Free()
			check(x.CopyFrom(r.S, own))
			check(p.AllReduceNorm(r.Ctx, r.S, out, x, norm))
			check(own.CopyFrom(r.S, out))
		})
		check(graph.Launch(r.S))
		check(r.holds(r.S, own.Buffer(), c.Out()))
	})
}

func (r *session) userBuffers(g *group.Group, comm *nccl.Comm) {
	p := must(userbuf.New(r.Ctx, g, r.Dev, userbuf.Config{BufferSize: kib, MinSlots: 1, Comm: comm}))
	r.atEnd(func() error { return p.Close(r.Ctx) })
	first := must(p.Acquire(r.Ctx, r.S, kib))
	if comm == nil {
		_, err := p.Peers(r.Ctx, r.S, first)
		check(errors.Join(err, first.Free()))
		first = must(p.Acquire(r.Ctx, r.NewStream(), kib))
	}
	r.atEnd(first.Free)
	x := r.keep(must(p.AcquireTensor(r.Ctx, r.S, dtype.Float32, 8))) // The pool grows.
	r.sum(g, x, func() error { return p.AllReduce(r.Ctx, r.S, x) })
}

func TestSweepUserBuffers(t *testing.T) {
	sweepOnHost(t, func(r *session, g *group.Group) { r.userBuffers(g, nil) })
}

func TestSweepNCCL(t *testing.T) {
	lib := standin.New(t, standin.Config{GPUs: 2})
	library := nccl.WithLibrary(standin.NewNCCL(t, lib, standin.NCCLConfig{}).Path)
	sweepStandIn(t, lib, pair("cuda:1", testdev.Options{Library: lib.Path}, func(r *session, g *group.Group) {
		comm := must(nccl.New(r.Ctx, g, r.Dev, library))
		r.atEnd(func() error { return comm.Close(r.Ctx) })
		x := r.keep(must(r.S.NewTensor(dtype.Float32, 8)))
		registration := must(comm.Register(r.Ctx, x.Buffer()))
		r.sum(g, x, func() error { return comm.Queue(r.Ctx, r.S, nccl.AllReduce(x, x, nccl.Sum)) })
		graph := r.capture(func() { check(comm.Queue(r.Ctx, r.S, nccl.AllReduce(x, x, nccl.Sum))) })
		r.sum(g, x, func() error { return graph.Launch(r.S) })
		check(graph.Close())
		check(registration.Close(r.Ctx))
		r.userBuffers(g, comm)
	}))
}

// NCCL frees a communicator only after its graphs, so their release cannot wait for the device to close.
func TestNCCLClosesAfterAFailedReleaseOfItsGraph(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	library := nccl.WithLibrary(standin.NewNCCL(t, lib, standin.NCCLConfig{}).Path)
	dev, drv, err := testdev.OpenWith("cuda:0", testdev.Options{Library: lib.Path}, nil)
	check(err)
	err = scenario(t, func(r *session) {
		comm, x := must(nccl.New(r.Ctx, r.join(1)[0], dev, library)), r.keep(must(r.S.NewTensor(dtype.Float32, 8)))
		graph := r.capture(func() { check(comm.Queue(r.Ctx, r.S, nccl.AllReduce(x, x, nccl.Sum))) })
		drv.FailNth(1)
		check(graph.Close())
		check(expect(drv.Fired(), "no release has failed"))
		check(comm.Close(r.Ctx))
	})(dev)
	if err = errors.Join(err, dev.Close()); err != nil {
		t.Fatal(err)
	}
}
