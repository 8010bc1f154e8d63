package ops

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/transfer/hazard"
)

// Layer is two buffers that are made of rows of one size.
type Layer struct {
	Dst, Src core.Buffer
	RowSize  int
	// DstRows and SrcRows cannot be told from the lengths if RowSize is 0.
	DstRows, SrcRows int
}

// IndexedCopy is a copy of row SrcRows[i] to row DstRows[i], for each i, in each of some layers.
type IndexedCopy struct {
	Layers           int
	DstRows, SrcRows []int
	EnginesOnly      bool
}

// acquiredLayer is a Layer with its addresses and the way that it is copied.
type acquiredLayer struct {
	hazard.Layer
	dst, src core.Buffer
	route    route
	way      core.Direction
}

// compareCopying is 0 for layers that one launch can copy.
func compareCopying(a, b *acquiredLayer) int {
	return cmp.Or(cmp.Compare(a.route, b.route), cmp.Compare(a.way, b.way), cmp.Compare(a.RowSize, b.RowSize))
}

// indexed is the working memory of one CopyIndexed.
type indexed struct {
	dst, src core.RefSet
	layers   []acquiredLayer  // in the caller's order
	shapes   []hazard.Layer   // of the same
	sorted   []*acquiredLayer // those with bytes to copy, by compareCopying and then by address
	bytes    traffic
	checker  hazard.RowChecker
}

var indexedCopies = sync.Pool{New: func() any { return new(indexed) }}

// CopyIndexed checks all the rows and then queues them, in no particular order. It keeps neither list.
func CopyIndexed(s *core.Stream, c IndexedCopy, layerAt func(int) (Layer, error)) error {
	if err := s.Check(); err != nil {
		return err
	}
	if len(c.DstRows) != len(c.SrcRows) {
		return fmt.Errorf("the lists name %d source rows and %d destination rows", len(c.SrcRows), len(c.DstRows))
	}
	x := indexedCopies.Get().(*indexed)
	defer x.recycle()
	for i := range c.Layers {
		l, err := layerAt(i)
		if err == nil {
			err = x.acquire(s, l, c)
		}
		if err != nil {
			return fmt.Errorf("layer %d: %w", i, err)
		}
	}
	if len(c.DstRows) == 0 {
		return nil
	}
	if err := x.checker.Check(x.shapes, c.DstRows, c.SrcRows); err != nil {
		return err
	}
	err := x.queue(s, c)
	if err == nil && s.ChecksRaces() {
		noteIndexed(s, x.sorted, c)
	}
	return x.bytes.count(s.Device(), err)
}

func (x *indexed) recycle() {
	x.dst.Release()
	x.src.Release()
	clear(x.layers)
	clear(x.sorted)
	x.layers, x.shapes, x.sorted, x.bytes = x.layers[:0], x.shapes[:0], x.sorted[:0], traffic{}
	indexedCopies.Put(x)
}

func (x *indexed) acquire(s *core.Stream, l Layer, c IndexedCopy) error {
	to, err := x.dst.Acquire(s, l.Dst, core.Write)
	if err != nil {
		return fmt.Errorf("destination: %w", err)
	}
	from, err := x.src.Acquire(s, l.Src, core.Read)
	if err != nil {
		return fmt.Errorf("source: %w", err)
	}
	shape := hazard.Layer{
		Dst: to.Start + uintptr(l.Dst.Offset()), Src: from.Start + uintptr(l.Src.Offset()),
		DstRows: l.DstRows, SrcRows: l.SrcRows, RowSize: l.RowSize,
	}
	route, way := routes[to.Kind][from.Kind], core.DirectionOf(to.Kind, from.Kind)
	switch {
	case !s.Capturing():
	case to.Kind == driver.Host || from.Kind == driver.Host:
		return core.ErrNeedsCPU
	case route == onCPU && c.EnginesOnly:
		return errPinnedInGraph
	}
	x.layers, x.shapes = append(x.layers, acquiredLayer{shape, l.Dst, l.Src, route, way}), append(x.shapes, shape)
	x.bytes[way] += len(c.DstRows) * l.RowSize
	return nil
}

func (x *indexed) queue(s *core.Stream, c IndexedCopy) error {
	for i := range x.layers {
		if x.layers[i].RowSize > 0 {
			x.sorted = append(x.sorted, &x.layers[i])
		}
	}
	if len(x.sorted) == 0 {
		return nil
	}
	slices.SortFunc(x.sorted, func(a, b *acquiredLayer) int { return cmp.Or(compareCopying(a, b), cmp.Compare(a.Dst, b.Dst)) })
	tables, err := acquireTable(s, 2*(len(x.sorted)+len(c.DstRows))*kernels.WordSize)
	if err != nil {
		return err
	}
	defer tables.Release()
	all := rowGroup{Rows: fillTables(tables.Addr, x.sorted, c), layers: x.sorted}
	return all.queue(s, c.EnginesOnly || all.suitsEngines(s, &x.bytes))
}

// fillTables writes the addresses of the layers, and the indices, at addr. The result lacks a Size.
func fillTables(addr uintptr, layers []*acquiredLayer, c IndexedCopy) kernels.Rows {
	r := kernels.Rows{Layers: len(layers), Count: len(c.DstRows)}
	r.Dst = kernels.RowSide{Starts: addr, Indices: addr + uintptr(2*r.Layers*kernels.WordSize)}
	r.Src = r.Dst.Skip(r.Layers, r.Count)
	dsts, srcs := kernels.Words[uintptr](r.Dst.Starts, r.Layers), kernels.Words[uintptr](r.Src.Starts, r.Layers)
	for i, l := range layers {
		dsts[i], srcs[i] = l.Dst, l.Src
	}
	copy(kernels.Words[int](r.Dst.Indices, r.Count), c.DstRows)
	copy(kernels.Words[int](r.Src.Indices, r.Count), c.SrcRows)
	return r
}
