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

// timeSums adds a row for each size. The rows have no peer: between ranks that share a GPU, NCCL can only use sockets.
func (p *pair) timeSums(sizes []int) error {
	local, err := p.m.Local()
	if err != nil {
		return err
	}
	for _, size := range sizes {
		name := fmt.Sprintf("All-reduce of %s of float32, two processes, %v path", bytesize.Format(size), p.m.Info().Path)
		p.rows = append(p.rows, newRow(name, p.timeSum(local, size), nil))
	}
	return nil
}

// timeSum checks one sum, and then times sums of zeros, which stay finite.
func (p *pair) timeSum(b gpumem.Buffer, size int) figure {
	x, err := multicast.TensorAt(b, dtype.Float32, 0, size/4)
	if err != nil {
		return failed(us, err)
	}
	sum := func() error { return p.m.AllReduce(p.s, x) }
	got := make([]float32, x.Len())
	err = errors.Join(gpumem.Fill(p.s, x, float32(1+p.g.Rank())), sum(), gpumem.Download(p.ctx, p.s, got, x), gpumem.Fill(p.s, x, float32(0)))
	if err == nil && (slices.Min(got) != 3 || slices.Max(got) != 3) {
		err = errors.New("the sum is wrong")
	}
	if err := p.g.Agree(p.ctx, "check a sum", err); err != nil {
		return failed(us, err)
	}
	return p.time(us, min(max((32<<20)/size, 2), 10), sum)
}
