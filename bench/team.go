package main

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/multicast"
)

// member is a goroutine rank. All its tensors lie in its multicast block, so nothing is allocated between launches.
type member struct {
	decode
	ctx context.Context
	g   *group.Group
	s   *gpumem.Stream
	m   *multicast.Memory
}

// team is some ranks, and the elements of bfloat16 in each one's block.
type team struct {
	ranks, elements int
	barrier         multicast.BarrierKind
}

// runTeam returns rank 0's result.
func runTeam[T any](ctx context.Context, d decode, t team, work func(*member) (T, error)) (result T, err error) {
	streams := make([]*gpumem.Stream, t.ranks)
	for i := range streams { // The driver deals out its queues in turn, so these are made together.
		if streams[i], err = d.dev.NewStream(); err != nil {
			return result, err
		}
	}
	err = group.Run(ctx, t.ranks, func(ctx context.Context, g *group.Group) error {
		m, err := multicast.Alloc(ctx, g, d.dev, 2*t.elements, multicast.WithBarrier(t.barrier))
		if err != nil {
			return err
		}
		own, err := work(&member{d, ctx, g, streams[g.Rank()], m})
		if err != nil {
			return err
		}
		if g.Rank() == 0 {
			result = own
		}
		return errors.Join(m.Close(ctx), streams[g.Rank()].Close())
	})
	return result, err
}

// tensors cuts the start of the block into tensors of bfloat16, each some rows of width elements.
func (m *member) tensors(width int, rows ...int) ([]gpumem.Tensor, error) {
	local, err := m.m.Local()
	list, offset := make([]gpumem.Tensor, len(rows)), 0
	for i := 0; i < len(rows) && err == nil; i++ {
		list[i], err = multicast.TensorAt(local, dtype.BFloat16, offset, rows[i], width)
		offset += rows[i] * width
	}
	return list, err
}

func gatherFrom[T any](m *member, own T) ([]T, error) {
	return ranks.Gather(m.ctx, (*ranks.Group)(m.g), "compare results", own, nil)
}

// timeGraph is time for launches of a graph of queue's work.
func (m *member) timeGraph(calls int, reset, queue func() error) (float64, error) {
	graph, err := m.s.Capture(queue)
	if err != nil {
		return 0, err
	}
	defer graph.Close()
	return m.time(calls, reset, func() error { return graph.Launch(m.s) })
}

// time is the median, over the runs, of the slowest rank's microseconds for one of queue's calls. A run is reset and then
// queue twice. Only the second is timed: the first brings the ranks into step, and lets the CPU get ahead.
func (m *member) time(calls int, reset, queue func() error) (float64, error) {
	start, err := m.dev.NewEvent(gpumem.WithTiming())
	if err != nil {
		return 0, err
	}
	defer start.Close()
	end, err := m.dev.NewEvent(gpumem.WithTiming())
	if err != nil {
		return 0, err
	}
	defer end.Close()
	times, err := repeat(1+m.Runs, func() (float64, error) {
		if err := errors.Join(reset(), queue(), m.s.Record(start), queue(), m.s.Record(end), m.s.Sync(m.ctx)); err != nil {
			return 0, err
		}
		elapsed, err := end.Since(start)
		if err != nil {
			return 0, err
		}
		all, err := gatherFrom(m, elapsed)
		if err != nil {
			return 0, err
		}
		return float64(slices.Max(all)) / 1e3 / float64(calls), nil
	})
	if err != nil {
		return 0, err
	}
	return median(times[1:]), nil // The first run warms up.
}

func inMicroseconds(who string, value float64) figure {
	return figure{Who: who, Value: value, Unit: "us"}
}

// inARow returns a function that makes calls 0 to n-1.
func inARow(n int, call func(i int) error) func() error {
	return func() (err error) {
		for i := 0; i < n && err == nil; i++ {
			err = call(i)
		}
		return err
	}
}
