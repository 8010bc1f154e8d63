package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/ranks/libnccl"
	"github.com/gpumem/gpumem/nccl"
)

// This section times how long a call keeps the CPU, and not the sum, which between ranks on one GPU goes over sockets.
// It needs two ranks, since NCCL takes a short cut for one.

func init() {
	register("nccl", benchNCCL)
	pairWork["nccl"] = (*pair).timeNCCL
}

const (
	ncclElements = 1024
	ncclBatch    = 8
)

func benchNCCL(b *bench) error {
	if _, err := nccl.NewResource(b.dev); errors.Is(err, errors.ErrUnsupported) {
		b.add(row{Name: "NCCL", Verdict: notMeasured, Note: err.Error()})
		return nil
	}
	return b.runPair()
}

func (p *pair) timeNCCL() (err error) {
	// First, since it arranges for the ranks to share the GPU.
	comm, err := nccl.New(p.ctx, p.g, p.dev)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, comm.Close(p.ctx)) }()
	all, err := p.s.NewTensor(dtype.Float32, ncclBatch, ncclElements)
	if err != nil {
		return err
	}
	defer all.Free()
	ops := make([]nccl.Op, ncclBatch)
	for i := range ops {
		x, err := all.At(i)
		if err != nil {
			return err
		}
		ops[i] = nccl.AllReduce(x, x, nccl.Sum)
	}
	names := map[int]string{1: "Queue an all-reduce of 4 KiB", ncclBatch: fmt.Sprintf("Queue %d of them in one call", ncclBatch)}
	for _, count := range []int{1, ncclBatch} {
		ours := p.timeQueueing(us, all, count, func() error { return comm.Queue(p.ctx, p.s, ops[:count]...) })
		if ours.err != nil {
			return ours.err
		}
		for _, blocking := range []bool{true, false} {
			peer := p.timeBareNCCL(comm.Info().Library, blocking, all, count)
			name := fmt.Sprintf("%s, beside %s", names[count], peer.Who)
			p.rows = append(p.rows, within(name, 0, ours, peer).noting("NCCL %s", comm.Info().Version))
		}
	}
	return nil
}

// timeQueueing checks that queue sums the first count rows, and gives its median microseconds on an idle stream.
func (p *pair) timeQueueing(who string, all gpumem.Tensor, count int, queue func() error) figure {
	got := make([]float32, all.Len())
	err := errors.Join(gpumem.Fill(p.s, all, float32(1+p.g.Rank())), queue(), gpumem.Download(p.ctx, p.s, got, all), gpumem.Fill(p.s, all, float32(0)))
	if got = got[:count*ncclElements]; err == nil && (slices.Min(got) != 3 || slices.Max(got) != 3) {
		err = errors.New("the sum is wrong")
	}
	if err := p.g.Agree(p.ctx, "check a sum", err); err != nil {
		return failed(who, err)
	}
	times, err := repeat(p.scaled(100), func() (float64, error) {
		start := clock()
		err := queue()
		return clock() - start, errors.Join(err, p.s.Sync(p.ctx))
	})
	if err != nil {
		return failed(who, err)
	}
	return figure{Who: who, Value: median(times) / 1e3, Unit: "us"}
}

// timeBareNCCL makes the same calls on a communicator of its own, with none of our checks and nothing that watches it.
func (p *pair) timeBareNCCL(library string, blocking bool, all gpumem.Tensor, count int) figure {
	who := "non-blocking NCCL"
	if blocking {
		who = "blocking NCCL"
	}
	if !p.Peers {
		return failed(who, errNoPeers)
	}
	addr, err := all.Ptr(p.s)
	bare := bareComm{pair: p, blocking: blocking}
	defer bare.abort()
	if err := bare.open(library, err); err != nil {
		return failed(who, err)
	}
	stream := p.s.Handle()
	sums := func() (err error) {
		for i := 0; i < count && err == nil; i++ {
			at := addr + uintptr(i*ncclElements*4)
			err = bare.lib.Queue(bare.handle, stream, libnccl.Transfer{Dst: at, Src: at, Count: ncclElements, Type: libnccl.Float32})
		}
		return err
	}
	result := p.timeQueueing(who, all, count, func() error { return bare.call(func() error { return bare.lib.Group(sums) }) })
	if err := p.g.Agree(p.ctx, "finish the sums", result.err); err != nil {
		return failed(who, err)
	}
	return result
}

// bareComm is a communicator straight from the binding.
type bareComm struct {
	*pair
	blocking bool
	lib      *libnccl.Library
	handle   libnccl.Comm
}

func (c *bareComm) do(fn func() error) error { return (*core.Device)(c.dev).Driver().Do(fn) }

// open is collective. err is this rank's failure so far.
func (c *bareComm) open(library string, err error) error {
	if err == nil {
		c.lib, err = libnccl.Load(library)
	}
	var id libnccl.UniqueID
	if err == nil && c.g.Rank() == 0 {
		err = c.do(func() (err error) { id, err = c.lib.NewUniqueID(); return err })
	}
	text, err := (*ranks.Group)(c.g).Broadcast(c.ctx, "NCCL ID", 0, id.Bytes[:], err)
	if err != nil {
		return err
	}
	copy(id.Bytes[:], text)
	start := c.lib.Init
	if c.blocking {
		start = c.lib.InitBlocking
	}
	return c.call(func() (err error) { c.handle, err = start(id, c.g.Rank(), c.g.Size()); return err })
}

// call returns once NCCL has finished fn's call.
func (c *bareComm) call(fn func() error) error {
	return c.do(func() error {
		err := fn()
		for busy := !c.blocking; busy && err == nil; {
			if busy, err = c.lib.Busy(c.handle); err == nil {
				err = c.ctx.Err()
			}
		}
		return err
	})
}

func (c *bareComm) abort() {
	if c.handle != 0 {
		_ = c.do(func() error { return c.lib.Abort(c.handle) }) // The figure does not depend on it.
	}
}
