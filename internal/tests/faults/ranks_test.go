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
	"github.com/gpumem/gpumem/internal/testutil/ncclstandin"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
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
func pair(peerName string, peerOptions testdev.Options, script func(*rig, *group.Group)) func(*rig) {
	return func(r *rig) {
		peer := (*gpumem.Device)(must(testdev.OpenCore(peerName, peerOptions)))
		r.atEnd(peer.Close)
		groups, rigs := r.join(2), []*rig{{ctx: r.ctx, dev: r.dev, s: r.s}, {ctx: r.ctx, dev: peer, s: must(peer.NewStream())}}
		errs := together(2, func(rank int) {
			err := attempt(func() { script(rigs[rank], groups[rank]) })
			if err == nil {
				err = groups[rank].Barrier(r.ctx)
			}
			if err != nil {
				groups[rank].Fail(err)
			}
			check(fromText(errors.Join(err, rigs[rank].end())))
		})
		for _, err := range errs {
			if !errors.Is(err, faulty.ErrInjected) {
				check(err)
			}
		}
		check(errors.Join(errs...))
	}
}

func sweepOnHost(t *testing.T, script func(*rig, *group.Group)) {
	t.Helper()
	testdev.NeedLinux(t, "these features")
	testdev.SweepWith(t, "host", testdev.Options{}, nil, scenario(t, pair("host", testdev.Options{}, script)))
}

// sum has each rank contribute its number plus one.
func (r *rig) sum(g *group.Group, x gpumem.Tensor, reduce func() error) {
	check(gpumem.Fill(r.s, x, float32(g.Rank()+1)))
	check(reduce())
	got := make([]float32, x.Len())
	check(gpumem.Download(r.ctx, r.s, got, x))
	check(expect(slices.Min(got) == 3 && slices.Max(got) == 3, "the sum is wrong"))
}

func TestSweepMulticast(t *testing.T) {
	sweepOnHost(t, func(r *rig, g *group.Group) {
		m := must(multicast.Alloc(r.ctx, g, r.dev, 64, multicast.WithPath(multicast.Peer)))
		r.atEnd(func() error { return m.Close(r.ctx) })
		check(m.Resize(r.ctx, 4*mib))
		x := must(multicast.TensorAt(must(m.Local()), dtype.Uint8, 0, 2, 16))
		check(x.Buffer().Fill(r.s, byte(g.Rank()+1)))
		check(m.AllGather(r.s, x))
		check(r.holds(r.s, x.Buffer(), slices.Concat(same(1, 16), same(2, 16))))
		check(x.Buffer().Fill(r.s, byte(g.Rank()+5)))
		check(m.Broadcast(r.s, x, 1))
		check(m.Signal(r.s, 1-g.Rank()))
		check(m.Wait(r.s, 1-g.Rank()))
		check(r.holds(r.s, must(must(m.Peer(0)).Slice(0, 32)), same(6, 32)))
		check(errors.Join(errOf(m.PeerTable()), errOf(m.PadTable())))
	})
}

func (r *rig) userBuffers(g *group.Group, comm *nccl.Comm) {
	p := must(userbuf.New(r.ctx, g, r.dev, userbuf.Config{BufferSize: kib, MinSlots: 1, Comm: comm}))
	r.atEnd(func() error { return p.Close(r.ctx) })
	first := must(p.Acquire(r.ctx, r.s, kib))
	if comm == nil {
		_, err := p.Peers(r.ctx, r.s, first)
		check(errors.Join(err, first.Free()))
		first = must(p.Acquire(r.ctx, r.stream(), kib))
	}
	r.atEnd(first.Free)
	x := r.keep(must(p.AcquireTensor(r.ctx, r.s, dtype.Float32, 8))) // The pool grows.
	r.sum(g, x, func() error { return p.AllReduce(r.ctx, r.s, x) })
}

func TestSweepUserBuffers(t *testing.T) {
	sweepOnHost(t, func(r *rig, g *group.Group) { r.userBuffers(g, nil) })
}

func TestSweepNCCL(t *testing.T) {
	lib := standin.New(t, standin.Config{GPUs: 2})
	library := nccl.WithLibrary(ncclstandin.New(t, lib, ncclstandin.Config{}).Path)
	sweepStandIn(t, lib, pair("cuda:1", testdev.Options{Library: lib.Path}, func(r *rig, g *group.Group) {
		comm := must(nccl.New(r.ctx, g, r.dev, library))
		r.atEnd(func() error { return comm.Close(r.ctx) })
		x := r.keep(must(r.s.NewTensor(dtype.Float32, 8)))
		registration := must(comm.Register(r.ctx, x.Buffer()))
		r.sum(g, x, func() error { return comm.Queue(r.ctx, r.s, nccl.AllReduce(x, x, nccl.Sum)) })
		check(registration.Close(r.ctx))
		r.userBuffers(g, comm)
	}))
}
