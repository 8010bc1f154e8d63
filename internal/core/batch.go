package core

import (
	"fmt"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/transfer/hazard"
)

// Copy has the layout of the root package's.
type Copy struct{ Dst, Src Handle }

// route is how a copy of a batch is made.
type route uint8

const (
	onDevice route = iota
	onCPU
	hostToGPU
	gpuToHost
	routeCount
)

// routes is indexed by the kinds of the destination and the source.
var routes = [driver.KindCount][driver.KindCount]route{
	driver.GPU:     {driver.Host: hostToGPU},
	driver.Host:    {driver.GPU: gpuToHost, driver.Host: onCPU, driver.Pinned: onCPU, driver.Managed: onCPU},
	driver.Pinned:  {driver.Host: onCPU, driver.Pinned: onCPU},
	driver.Managed: {driver.Host: onCPU},
}

// batch is the working memory of one CopyBatch.
type batch struct {
	dst, src RefSet
	ranges   []kernels.Range // one for each copy; empty if there is nothing to do
	routes   []route
	mixed    bool // some route is not onDevice
	bytes    [DirectionCount]int
	checker  hazard.Checker
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// CopyBatch checks all the copies and then queues them, in no particular order.
func (s *Stream) CopyBatch(copies []Copy) error {
	if err := s.Check(); err != nil {
		return err
	}
	b := batches.Get().(*batch)
	defer b.recycle()
	if err := b.resolve(s, copies); err != nil {
		return err
	}
	if err := b.checker.Check(b.ranges); err != nil {
		return err
	}
	var err error
	if b.mixed {
		err = b.queueMixed(s)
	} else {
		err = s.CopyRanges(b.ranges)
	}
	if err == nil && s.races != nil {
		s.noteBatch(copies, b)
	}
	for way := range DirectionCount {
		err = s.dev.CountCopy(way, b.bytes[way], err)
	}
	return err
}

func (b *batch) recycle() {
	b.dst.Release()
	b.src.Release()
	batches.Put(b)
}

// resolve pins the buffers and finds their addresses.
func (b *batch) resolve(s *Stream, copies []Copy) (err error) {
	ranges := slices.Grow(b.ranges[:0], len(copies))[:len(copies)]
	chosen := slices.Grow(b.routes[:0], len(copies))[:len(copies)]
	b.ranges, b.routes = ranges, chosen
	clear(b.bytes[:])
	var union route
	to, from := &b.dst.recent[0], &b.src.recent[0]
	for i := range copies {
		dst, src := &copies[i].Dst.b, &copies[i].Src.b
		if !to.Covers(dst) || dst.ReadOnly() {
			if to, err = b.dst.Acquire(s, *dst, Write); err != nil {
				return fmt.Errorf("copy %d: destination: %w", i, err)
			}
		}
		if !from.Covers(src) {
			if from, err = b.src.Acquire(s, *src, Read); err != nil {
				return fmt.Errorf("copy %d: source: %w", i, err)
			}
		}
		if dst.size != src.size {
			return fmt.Errorf("copy %d: the source has %d bytes and the destination %d", i, src.size, dst.size)
		}
		r := kernels.Range{Dst: to.start + uintptr(dst.Offset()), Src: from.start + uintptr(src.Offset()), Size: dst.size}
		if r.Dst == r.Src {
			r.Size = 0
		}
		ranges[i], chosen[i] = r, routes[to.kind][from.kind]
		union |= chosen[i]
		b.bytes[directions[to.kind][from.kind]] += r.Size
	}
	b.mixed = union != onDevice
	return nil
}

func (b *batch) queueMixed(s *Stream) error {
	inHost := func(p Ref) bool { return p.Kind == driver.Host }
	if s.Capturing() && (slices.ContainsFunc(b.dst.refs, inHost) || slices.ContainsFunc(b.src.refs, inHost)) {
		return errNeedsCPU
	}
	// The lists are new because queued functions keep them.
	var lists [routeCount][]kernels.Range
	for i, r := range b.ranges {
		if r.Size > 0 {
			lists[b.routes[i]] = append(lists[b.routes[i]], r)
		}
	}
	if err := s.CopyRanges(lists[onDevice]); err != nil {
		return err
	}
	if err := s.bounceRanges(lists[hostToGPU], true); err != nil {
		return err
	}
	if err := s.bounceRanges(lists[gpuToHost], false); err != nil {
		return err
	}
	if s.Capturing() {
		return s.copyByKernel(lists[onCPU])
	}
	return s.copyRangesOnCPU(lists[onCPU])
}
