package main

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/sys/shm"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
)

func (p *pair) compareBarriers() error {
	calls := p.scaled(2000)
	ours := p.time(us, calls, func() error { return p.m.Barrier(p.s) })
	if ours.err != nil {
		return ours.err
	}
	p.rows = append(p.rows, within("Barrier between two processes", 1.5, ours, p.bareBarrier(calls)))
	return nil
}

// bareBarrier is one driver call that stores the other rank's word and waits for this one's.
func (p *pair) bareBarrier(calls int) figure {
	const who, pitch = "bare stream memory operations", 128
	if !p.Peers || !p.onGPU() {
		return failed(who, errNoPeers)
	}
	words, unmap, err := p.shareWords()
	if err != nil {
		return failed(who, err)
	}
	drv, stream, own := (*core.Device)(p.dev).Driver(), driver.Stream(p.s.Handle()), p.g.Rank()*pitch
	release := func(error) { shm.CounterAt(words.Host + uintptr(own)).Store(1 << 30) }
	forget, err := (*ranks.Group)(p.g).OnFailure(release)
	if err != nil {
		unmap()
		return failed(who, err)
	}
	ops := []driver.WordOp{{Offset: pitch - own}, {Offset: own, Wait: true}}
	result := p.time(who, calls, func() error {
		ops[0].Value++
		ops[1].Value++
		return drv.QueueWords(stream, words, ops)
	})
	if result.err != nil {
		p.g.Fail(result.err)
		return result // The words stay, since the stream may still be waiting on them.
	}
	forget()
	unmap()
	return result
}

func (p *pair) shareWords() (words driver.Words, unmap func(), err error) {
	size := os.Getpagesize()
	f, err := shm.Create("gpumem-bench", size)
	if err != nil {
		return words, nil, err
	}
	defer f.Close()
	all, err := (*ranks.Group)(p.g).AllGatherDescriptors(p.ctx, "share words", []int{int(f.Fd())}, nil)
	if err != nil {
		return words, nil, err
	}
	ranks.CloseDescriptors(all[1])
	first := os.NewFile(uintptr(all[0][0]), "gpumem-bench")
	defer first.Close()
	return ops.MapWords((*core.Device)(p.dev), first, size)
}

func (p *pair) sumSizes() (sizes []int) {
	for _, size := range []int{4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20} {
		sizes = append(sizes, 4*p.scaled(size/4))
	}
	return slices.Compact(sizes)
}

// compareSums measures all of ours before NCCL starts, so that its threads and kernels cannot disturb them.
func (p *pair) compareSums(sizes []int) error {
	local, err := p.m.Local()
	if err != nil {
		return err
	}
	var ours []figure
	for _, size := range sizes {
		ours = append(ours, p.timeSum(us, local, size, func(x gpumem.Tensor) error { return p.m.AllReduce(p.s, x) }))
	}
	theirs, note := p.timeNCCL(sizes)
	for i, size := range sizes {
		name := fmt.Sprintf("All-reduce of %s of float32, two processes, %v path", bytesize.Format(size), p.m.Info().Path)
		r := faster(name, 2, ours[i], theirs[i])
		r.Note = note
		p.rows = append(p.rows, r)
	}
	return nil
}

func (p *pair) timeNCCL(sizes []int) (figures []figure, note string) {
	const who = "NCCL"
	missing := func(err error) []figure { return slices.Repeat([]figure{failed(who, err)}, len(sizes)) }
	if !p.Peers || !p.onGPU() {
		return missing(errNoPeers), ""
	}
	b, err := p.s.Alloc(slices.Max(sizes))
	defer b.Free()
	if err := p.g.Agree(p.ctx, "allocate", err); err != nil {
		return missing(err), ""
	}
	comm, err := nccl.New(p.ctx, p.g, p.dev)
	if err != nil {
		return missing(err), ""
	}
	info := comm.Info()
	for _, size := range sizes {
		figures = append(figures, p.timeSum(who+" "+info.Version, b, size, func(x gpumem.Tensor) error {
			return comm.Queue(p.ctx, p.s, nccl.AllReduce(x, x, nccl.Sum))
		}))
	}
	if err := comm.Close(p.ctx); err != nil {
		return missing(err), ""
	}
	if info.SharedGPU {
		note = "NCCL uses sockets between ranks that share a GPU"
	}
	return figures, note
}

// timeSum checks one sum, and then times sums of zeros, which stay finite.
func (p *pair) timeSum(who string, b gpumem.Buffer, size int, sum func(gpumem.Tensor) error) figure {
	x, err := multicast.TensorAt(b, dtype.Float32, 0, size/4)
	if err != nil {
		return failed(who, err)
	}
	got := make([]float32, x.Len())
	err = errors.Join(gpumem.Fill(p.s, x, float32(1+p.g.Rank())), sum(x), gpumem.Download(p.ctx, p.s, got, x), gpumem.Fill(p.s, x, float32(0)))
	if err == nil && (slices.Min(got) != 3 || slices.Max(got) != 3) {
		err = errors.New("the sum is wrong")
	}
	if err := p.g.Agree(p.ctx, "check a sum", err); err != nil {
		return failed(who, err)
	}
	return p.time(who, min(max((32<<20)/size, 2), 10), func() error { return sum(x) })
}
