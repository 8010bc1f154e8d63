package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

func init() { register("graphs", benchGraphs) }

// chain is a graph's temporaries, of which the latest few are alive.
type chain struct {
	sizes []int
	alive int
}

// capturer is a graph pool, or noGraphPool.
type capturer interface {
	Capture(*gpumem.Stream, func() error) (*gpumem.Graph, error)
	Close() error
}

type noGraphPool struct{}

func (noGraphPool) Capture(s *gpumem.Stream, fn func() error) (*gpumem.Graph, error) {
	return s.Capture(fn)
}

func (noGraphPool) Close() error { return nil }

func benchGraphs(b *bench) error {
	equal, rising := chain{alive: 1}, chain{alive: 1}
	for i := range 64 {
		equal.sizes = append(equal.sizes, b.scaled(50*bytesize.MiB))
		rising.sizes = append(rising.sizes, b.scaled((20+i)*bytesize.MiB))
	}
	add := func(sizes string, c chain) {
		name := fmt.Sprintf("A graph of 64 temporaries of %s sizes, one alive at a time: peak reserved", sizes)
		b.add(within(name, 1.1, b.reservedByGraphs(noGraphPool{}, c), mebibytes("peak live", c.peakLive())))
	}
	add("equal", equal)
	add("rising", rising)
	b.addGraphPoolRows()
	return nil
}

func (c chain) peakLive() (peak int) {
	live := 0
	for i, size := range c.sizes {
		if live += size; i >= c.alive {
			live -= c.sizes[i-c.alive]
		}
		peak = max(peak, live)
	}
	return peak
}

// reservedByGraphs captures a graph of each chain from one new allocator, and then launches and checks them.
// It closes into after the graphs, and before the allocator whose memory that keeps.
func (b *bench) reservedByGraphs(into capturer, chains ...chain) figure {
	peak, err := b.withPool(gpumem.AllocatorConfig{}, 1, func(pool *gpumem.Allocator, streams []*gpumem.Stream) (err error) {
		defer func() { err = errors.Join(err, into.Close()) }()
		s := streams[0]
		graphs, results := make([]*gpumem.Graph, len(chains)), make([]gpumem.Buffer, len(chains))
		for i, c := range chains {
			if results[i], err = b.dev.Allocator(gpumem.Pinned).Alloc(s, 2*len(c.sizes)); err != nil {
				return err
			}
			defer results[i].Free()
			if graphs[i], err = into.Capture(s, func() error { return c.queue(pool, s, results[i]) }); err != nil {
				return err
			}
			defer graphs[i].Close()
		}
		for i := 0; i < 2*len(graphs) && err == nil; i++ { // The second round meets what the first left behind.
			err = launchChain(graphs[i%len(graphs)], s, results[i%len(graphs)])
		}
		return err
	})
	if err == nil && slices.ContainsFunc(chains, func(c chain) bool { return peak < c.peakLive() }) {
		err = fmt.Errorf("the allocator counts only %s reserved, so the graphs' memory is elsewhere", bytesize.Format(peak))
	}
	if err != nil {
		return failed(us, err)
	}
	return mebibytes(us, peak)
}

// queue fills each temporary with its number, from 1, and copies its first and last byte to result just before freeing
// it. Two that wrongly share memory then show there.
func (c chain) queue(pool *gpumem.Allocator, s *gpumem.Stream, result gpumem.Buffer) (err error) {
	buffers := make([]gpumem.Buffer, len(c.sizes))
	defer func() { err = errors.Join(err, freeAll(buffers)) }()
	for i := 0; i < len(buffers)+c.alive && err == nil; i++ {
		if old := i - c.alive; old >= 0 {
			err = errors.Join(copyByte(s, result, 2*old, buffers[old], 0),
				copyByte(s, result, 2*old+1, buffers[old], c.sizes[old]-1), freeAll(buffers[old:old+1]))
		}
		if i < len(buffers) && err == nil {
			if buffers[i], err = pool.Alloc(s, c.sizes[i]); err == nil {
				err = buffers[i].Fill(s, byte(1+i))
			}
		}
	}
	return err
}

func copyByte(s *gpumem.Stream, dst gpumem.Buffer, to int, src gpumem.Buffer, from int) error {
	dst, dstErr := dst.Slice(to, 1)
	src, srcErr := src.Slice(from, 1)
	if err := errors.Join(dstErr, srcErr); err != nil {
		return err
	}
	return dst.CopyFrom(s, src)
}

func launchChain(g *gpumem.Graph, s *gpumem.Stream, result gpumem.Buffer) error {
	data, err := result.Bytes()
	clear(data)
	if err := errors.Join(err, g.Launch(s), s.Sync(context.Background())); err != nil {
		return err
	}
	for i, got := range data {
		if want := byte(1 + i/2); got != want {
			return fmt.Errorf("temporary %d held the byte %d", want, got)
		}
	}
	return nil
}
