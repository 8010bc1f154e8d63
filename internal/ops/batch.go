package ops

import (
	"fmt"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/transfer/hazard"
)

// Copy has the layout of the root package's.
type Copy struct{ Dst, Src core.Handle }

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
	dst, src core.RefSet
	ranges   []kernels.Range // one for each copy; empty if there is nothing to do
	routes   []route
	mixed    bool // some route is not onDevice
	bytes    traffic
	checker  hazard.Checker
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// CopyBatch checks all the copies and then queues them, in no particular order.
func CopyBatch(s *core.Stream, copies []Copy, enginesOnly bool) error {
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
	var copier rangeCopier = CopyRanges
	if enginesOnly || b.suitsEngines(s) {
		copier = copyRangesByEngines
	}
	var err error
	if b.mixed {
		err = b.queueMixed(s, copier, enginesOnly)
	} else {
		err = copier(s, b.ranges)
	}
	if err == nil && s.ChecksRaces() {
		noteBatch(s, copies, b)
	}
	return b.bytes.count(s.Device(), err)
}

// suitsEngines decides for the whole batch, since one launch would make all of it wait for a multiprocessor.
// CopyRanges launches nothing for a few copies.
func (b *batch) suitsEngines(s *core.Stream) bool {
	return len(b.ranges) > fewRanges && b.bytes.mayUseEngines() && b.bytes.listTime(s, len(b.ranges)) <= b.bytes.allowance()
}

func (b *batch) recycle() {
	b.dst.Release()
	b.src.Release()
	batches.Put(b)
}

// noOwner covers no buffer.
var noOwner core.OwnerRange

// resolve acquires the buffers and finds their addresses.
func (b *batch) resolve(s *core.Stream, copies []Copy) (err error) {
	ranges := slices.Grow(b.ranges[:0], len(copies))[:len(copies)]
	chosen := slices.Grow(b.routes[:0], len(copies))[:len(copies)]
	b.ranges, b.routes = ranges, chosen
	clear(b.bytes[:])
	var union route
	to, from := &noOwner, &noOwner
	for i := range copies {
		dst, src := copies[i].Dst.Pointer(), copies[i].Src.Pointer()
		if !to.Covers(dst) || dst.ReadOnly() {
			if to, err = b.dst.Acquire(s, *dst, core.Write); err != nil {
				return fmt.Errorf("copy %d: destination: %w", i, err)
			}
		}
		if !from.Covers(src) {
			if from, err = b.src.Acquire(s, *src, core.Read); err != nil {
				return fmt.Errorf("copy %d: source: %w", i, err)
			}
		}
		if dst.Len() != src.Len() {
			return fmt.Errorf("copy %d: the source has %d bytes and the destination %d", i, src.Len(), dst.Len())
		}
		r := kernels.Range{Dst: to.Start + uintptr(dst.Offset()), Src: from.Start + uintptr(src.Offset()), Size: dst.Len()}
		if r.Dst == r.Src {
			r.Size = 0
		}
		ranges[i], chosen[i] = r, routes[to.Kind][from.Kind]
		union |= chosen[i]
		b.bytes[core.DirectionOf(to.Kind, from.Kind)] += r.Size
	}
	b.mixed = union != onDevice
	return nil
}

func (b *batch) queueMixed(s *core.Stream, copier rangeCopier, enginesOnly bool) error {
	if s.Capturing() && (b.dst.Has(driver.Host) || b.src.Has(driver.Host)) {
		return core.ErrNeedsCPU
	}
	// The lists are new because queued functions keep them.
	var lists [routeCount][]kernels.Range
	for i, r := range b.ranges {
		if r.Size > 0 {
			lists[b.routes[i]] = append(lists[b.routes[i]], r)
		}
	}
	if s.Capturing() && enginesOnly && len(lists[onCPU]) > 0 {
		return errPinnedInGraph
	}
	if err := copier(s, lists[onDevice]); err != nil {
		return err
	}
	if err := bounceRanges(s, lists[hostToGPU], true, copier); err != nil {
		return err
	}
	if err := bounceRanges(s, lists[gpuToHost], false, copier); err != nil {
		return err
	}
	if s.Capturing() {
		return copyByKernel(s, lists[onCPU])
	}
	return copyRangesOnCPU(s, lists[onCPU])
}
