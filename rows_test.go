package gpumem_test

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// copyMode is the options of a call, of which the zero value has none.
type copyMode []gpumem.CopyOption

var byEngines = copyMode{gpumem.WithCopyEngines()}

// inBothModes runs a test with and without WithCopyEngines, on the device and on the stand-in driver.
func inBothModes(t *testing.T, test func(r streamPair, mode copyMode)) {
	withGraphs(t, func(r streamPair) {
		r.OK(r.Dev.Preload())
		r.run("automatic", func(r streamPair) { test(r, nil) })
		r.run("engines", func(r streamPair) { test(r, byEngines) })
	})
}

func (r streamPair) rows(kind gpumem.Kind, count, size int) gpumem.Tensor {
	r.Helper()
	return r.Tensor(kind, dtype.Uint8, count, size)
}

// separateLayers gives each tensor an allocation of its own.
func (r streamPair) separateLayers(to, from gpumem.Kind, layers, rows, size int) (pairs []gpumem.TensorPair) {
	for range layers {
		pairs = append(pairs, gpumem.TensorPair{Dst: r.rows(to, rows, size), Src: r.rows(from, rows, size)})
	}
	return pairs
}

// stackedLayers cuts each side from one allocation.
func (r streamPair) stackedLayers(to, from gpumem.Kind, layers, rows, size int) (pairs []gpumem.TensorPair) {
	dst, src := r.Tensor(to, dtype.Uint8, layers, rows, size), r.Tensor(from, dtype.Uint8, layers, rows+1, size)
	for i := range layers {
		pairs = append(pairs, gpumem.TensorPair{Dst: need(dst.At(i))(r), Src: need(src.At(i))(r)})
	}
	return pairs
}

// expectRows scribbles on layers that share no memory, and returns a check that the rows have been copied since.
func (r streamPair) expectRows(layers []gpumem.TensorPair, dstRows, srcRows []int) (check func()) {
	wants := make([][]byte, len(layers))
	for n, l := range layers {
		r.scribble(l.Src.Buffer())
		wants[n] = r.scribble(l.Dst.Buffer())
		source, size := r.Read(l.Src.Buffer()), len(wants[n])/l.Dst.Dim(0)
		for i, row := range dstRows {
			copy(wants[n][row*size:][:size], source[srcRows[i]*size:])
		}
	}
	return func() {
		r.Helper()
		for n, l := range layers {
			r.Holds(l.Dst.Buffer(), wants[n])
		}
	}
}

func (r streamPair) copiesRows(layers []gpumem.TensorPair, dstRows, srcRows []int, mode copyMode) {
	r.Helper()
	check := r.expectRows(layers, dstRows, srcRows)
	r.OK(r.S.CopyRows(layers, dstRows, srcRows, mode...))
	check()
}

func shuffled(count int, seed uint64) []int { return rand.New(rand.NewPCG(seed, 0)).Perm(count) }

// someDstRows and someSrcRows have a run on both sides, one on a single side, and a source that is named twice.
var someDstRows, someSrcRows = []int{8, 2, 3, 4, 5, 0}, []int{1, 5, 6, 7, 1, 2}

func TestCopyRowsOfAnySizesAndKinds(t *testing.T) {
	inBothModes(t, func(r streamPair, mode copyMode) {
		var layers []gpumem.TensorPair
		for _, to := range everyKind {
			for _, from := range everyKind {
				layers = append(layers, r.stackedLayers(to, from, 5, 9, 48)...)
				for _, size := range []int{0, 1, 48, 4097} {
					layers = append(layers, r.separateLayers(to, from, 1, 9, size)...)
				}
			}
		}
		mixed := make([]gpumem.TensorPair, len(layers))
		for i, at := range shuffled(len(layers), 1) {
			mixed[i] = layers[at]
		}
		r.copiesRows(mixed, someDstRows, someSrcRows, mode)
		r.copiesRows(layers[:5], nil, nil, mode)
		r.OK(r.S.CopyRows(nil, someDstRows, someSrcRows, mode...))
	})
}

func TestCopyRowsOfHostMemoryInSeveralRounds(t *testing.T) {
	r := newPair(t)
	for i, c := range []struct{ layers, rows, size int }{{3, 3, 500 << 10}, {2, 70, 64<<10 + 1}, {1, 2, 4<<20 + 1}} {
		mode := [...]copyMode{nil, byEngines}[i%2]
		r.copiesRows(r.separateLayers(gpumem.GPU, gpumem.Host, c.layers, c.rows, c.size), shuffled(c.rows, 1), shuffled(c.rows, 2), mode)
		r.copiesRows(r.separateLayers(gpumem.Host, gpumem.GPU, c.layers, c.rows, c.size), shuffled(c.rows, 3), shuffled(c.rows, 4), mode)
	}
}

func TestCopyRowsWithinATensor(t *testing.T) {
	inBothModes(t, func(r streamPair, mode copyMode) {
		for _, kind := range everyKind {
			layers := r.stackedLayers(kind, kind, 4, 9, 80)
			for i := range layers {
				layers[i].Src = layers[i].Dst
			}
			r.copiesRows(layers, []int{8, 3, 4, 0}, []int{1, 5, 6, 1}, mode)

			// Views may overlap where their chosen rows do not.
			x := r.rows(kind, 6, 8)
			check := r.expectRows([]gpumem.TensorPair{{Dst: x, Src: x}}, []int{2, 3}, []int{0, 1})
			r.OK(r.S.CopyRows([]gpumem.TensorPair{{Dst: need(x.Slice(2, 4))(r), Src: x}}, []int{0, 1}, []int{0, 1}, mode...))
			check()
		}
	})
}

func TestCopyRowsOfOtherTypesAndRanks(t *testing.T) {
	r := newPair(t)
	pair := func(elem dtype.Type, dims ...int) gpumem.TensorPair {
		return gpumem.TensorPair{Dst: r.Tensor(gpumem.GPU, elem, dims...), Src: r.Tensor(gpumem.Pinned, elem, dims...)}
	}
	layers := []gpumem.TensorPair{pair(dtype.Float32, 9), pair(dtype.BFloat16, 9, 4, 2, 8), pair(dtype.Float4E2M1, 9, 6)}
	r.copiesRows(layers, someDstRows, someSrcRows, nil)
}

func TestCopyRowsKeepsStreamOrder(t *testing.T) {
	r := newPair(t)
	for _, mode := range []copyMode{nil, byEngines} {
		for _, to := range everyKind {
			for _, from := range everyKind {
				r.run(fmt.Sprint(to, " from ", from, len(mode)), func(r streamPair) {
					layers, rows := r.separateLayers(to, from, 1, 16, 256), shuffled(16, 1)
					want := r.scribble(layers[0].Src.Buffer())
					r.inOrder(layers[0].Dst.Buffer(), func() { r.OK(r.S.CopyRows(layers, rows, rows, mode...)) })
					r.Holds(layers[0].Dst.Buffer(), want)
				})
			}
		}
	}
}

func TestQueuedRowsKeepTheirTablesAndTensors(t *testing.T) {
	inBothModes(t, func(r streamPair, mode copyMode) {
		const calls, each, size = 8, 4, 64
		for _, kinds := range [][2]gpumem.Kind{{gpumem.GPU, gpumem.Pinned}, {gpumem.GPU, gpumem.Host}, {gpumem.Pinned, gpumem.Pinned}} {
			layers, dstRows, srcRows := r.separateLayers(kinds[0], kinds[1], 1, calls*each, size), shuffled(calls*each, 1), shuffled(calls*each, 2)
			r.copiesRows(layers, dstRows, srcRows, mode) // Pinning memory may wait for the stream.
			check := r.expectRows(layers, dstRows, srcRows)
			resume := r.Stall(r.S)
			for at := 0; at < len(dstRows); at += each {
				r.OK(r.S.CopyRows(layers, dstRows[at:][:each], srcRows[at:][:each], mode...))
			}
			clear(dstRows)
			clear(srcRows)
			r.OK(layers[0].Src.Free())
			clear(need(r.Alloc(kinds[1], calls*each*size).Bytes())(r))
			resume()
			check()
		}
	})
}

func TestGraphCopiesTheCapturedRowsAsTheyAreAtEachLaunch(t *testing.T) {
	inBothModes(t, func(r streamPair, mode copyMode) {
		layers := append(r.stackedLayers(gpumem.Pinned, gpumem.GPU, 4, 9, 32), r.separateLayers(gpumem.GPU, gpumem.Managed, 2, 9, 33)...)
		pinned, host := r.separateLayers(gpumem.Pinned, gpumem.Pinned, 1, 9, 8), r.separateLayers(gpumem.GPU, gpumem.Host, 1, 9, 8)
		if mode == nil {
			layers = append(layers, pinned...)
		}
		untouched := r.expectRows(layers, nil, nil)
		g := r.capture(func() {
			dstRows, srcRows := append([]int{}, someDstRows...), append([]int{}, someSrcRows...)
			r.OK(r.S.CopyRows(layers, dstRows, srcRows, mode...))
			clear(dstRows)
			r.refused(r.S.CopyRows(append(layers[:1:1], host...), []int{1}, []int{0}, mode...), gpumem.ErrCapturing, "layer 1")
			r.refused(r.S.CopyRows(append(layers[:1:1], pinned...), []int{1}, []int{0}, byEngines...), gpumem.ErrCapturing, "WithCopyEngines")
		})
		untouched()
		for _, s := range []*gpumem.Stream{r.S, r.aside} {
			// This would take the graph's table, had that gone back to its pool.
			r.copiesRows(layers, shuffled(6, 1), shuffled(6, 2), nil)
			check := r.expectRows(layers, someDstRows, someSrcRows)
			r.Sync(r.S)
			r.OK(g.Launch(s), s.Sync(r.Ctx))
			check()
		}
		r.OK(g.Close())
	})
}

func TestRefusedRowsQueueNothing(t *testing.T) {
	r := newPair(t)
	type pair = gpumem.TensorPair
	good := r.separateLayers(gpumem.GPU, gpumem.Pinned, 1, 8, 16)
	dst, x, y := good[0].Dst, r.rows(gpumem.GPU, 8, 16), r.rows(gpumem.GPU, 4, 16)
	freed, foreign := r.rows(gpumem.GPU, 8, 16), newPair(t).rows(gpumem.GPU, 8, 16)
	r.OK(freed.Free())
	readOnly := need(gpumem.AsTensor(x.Buffer().AsReadOnly(), dtype.Uint8, 8, 16))(t)
	scalar, packed := r.Tensor(gpumem.GPU, dtype.Uint8), r.Tensor(gpumem.GPU, dtype.Float4E2M1, 8, 3)
	untouched := r.expectRows(good, nil, nil)
	to, from := []int{0, 1}, []int{2, 3}
	for name, c := range map[string]struct {
		pair
		dstRows, srcRows []int
		cause            any
	}{
		"lists":         {pair{x, y}, to, from[:1], "1 source rows and 2 destination rows"},
		"past the end":  {pair{y, x}, []int{0, 4}, from, "destination row 4, at position 1 of its list, is out of range: layer 1's destination has 4 rows"},
		"negative":      {pair{x, y}, to, []int{-1, 0}, "source row -1, at position 0"},
		"huge":          {pair{x, y}, to, []int{0, math.MaxInt}, "is out of range"},
		"named twice":   {pair{x, y}, []int{5, 1, 5}, []int{0, 1, 2}, "named twice: row 5 of layer 0, at position 0, has the same bytes as row 5 of layer 0, at position 2"},
		"layer twice":   {good[0], to, from, "named twice"},
		"aliased layer": {pair{need(dst.Slice(1, 4))(t), y}, to, from, "row 1 of layer 0, at position 1, has the same bytes as row 0 of layer 1"},
		"chained rows":  {pair{x, x}, to, []int{2, 0}, "source row 0 of layer 1, at position 1, is overwritten by destination row 0 of layer 1, at position 0"},
		"onto itself":   {pair{x, x}, to, []int{2, 1}, "source row 1 of layer 1, at position 1, overlaps its own destination"},
		"chained layer": {pair{x, dst}, to, []int{2, 0}, "is overwritten by destination row 0 of layer 0"},
		"freed":         {pair{x, freed}, to, from, gpumem.ErrFreed},
		"zero":          {pair{Src: x}, to, from, "layer 1: destination: the tensor is the zero value"},
		"foreign":       {pair{x, foreign}, to, from, "another device"},
		"read-only":     {pair{readOnly, y}, to, from, gpumem.ErrReadOnly},
		"types":         {pair{x, r.Tensor(gpumem.GPU, dtype.Int8, 8, 16)}, to, from, "does not convert"},
		"shapes":        {pair{x, need(y.Reshape(4, 2, 8))(t)}, to, from, "(4, 2, 8) and the destination (8, 16) differ"},
		"scalars":       {pair{scalar, scalar}, to, from, "rank 0"},
		"half bytes":    {pair{packed, packed}, to, from, "ends inside a byte"},
	} {
		r.run(name, func(r streamPair) {
			r.refused(r.S.CopyRows(append(good[:1:1], c.pair), c.dstRows, c.srcRows), c.cause)
		})
	}
	untouched()
	r.refused((*gpumem.Stream)(nil).CopyRows(good, to, from), "stream is nil")
}

func TestRowsTakeTheCheaperWay(t *testing.T) {
	r, counted := countingPair(t, standin.New(t, standin.Config{}))
	const layers, rows, size = 8, 32, 16 << 10
	inOrder, scattered := make([]int, rows), make([]int, rows)
	for i := range rows {
		inOrder[i], scattered[i] = i, rows-1-i
	}
	separate, stacked := r.separateLayers(gpumem.GPU, gpumem.Pinned, layers, rows, size), r.stackedLayers(gpumem.Pinned, gpumem.GPU, layers, rows, size)
	for name, c := range map[string]struct {
		layers  []gpumem.TensorPair
		srcRows []int
		mode    copyMode
		want    copyCounts
	}{
		"scattered":                 {separate, scattered, nil, copyCounts{launches: 1}},
		"scattered stack":           {stacked, scattered, nil, copyCounts{launches: 1}},
		"one run":                   {separate, inOrder, nil, copyCounts{lists: 1}},
		"one run of a stack":        {stacked, inOrder, nil, copyCounts{rectangles: 1}},
		"one run within the GPU":    {r.stackedLayers(gpumem.GPU, gpumem.GPU, layers, rows, size), inOrder, nil, copyCounts{launches: 1}},
		"scattered, engines":        {separate, scattered, byEngines, copyCounts{lists: 1}},
		"scattered stack, engines":  {stacked, scattered, byEngines, copyCounts{rectangles: rows}},
		"more than a list, engines": {r.separateLayers(gpumem.GPU, gpumem.Pinned, 33, rows, 4), scattered, byEngines, copyCounts{lists: 2}},
	} {
		check := r.expectRows(c.layers, inOrder, c.srcRows)
		r.equal(name, counted(func() { r.OK(r.S.CopyRows(c.layers, inOrder, c.srcRows, c.mode...)) }), c.want)
		check()
	}
}

func TestRowsThatAreSlowToQueueOnTheEnginesUseTheKernel(t *testing.T) {
	r, counted := countingPair(t, standin.New(t, standin.Config{}))
	const rows = 100
	layers, dstRows, srcRows := r.stackedLayers(gpumem.GPU, gpumem.Pinned, 4, rows, 64<<10), shuffled(rows, 1), make([]int, rows)
	for count, want := range map[int]copyCounts{10: {rectangles: 10}, rows: {launches: 1}} {
		r.equal(fmt.Sprint(count, " rows"), counted(func() { r.OK(r.S.CopyRows(layers, dstRows[:count], srcRows[:count])) }), want)
	}
}

func TestWarmRowsMakeNoGarbageForEach(t *testing.T) {
	if standin.Race() {
		t.Skip("the race detector makes sync.Pool drop items")
	}
	r := standInPair(t, standin.New(t, standin.Config{}), 0)
	rows := shuffled(64, 1)
	// An option, and a function for the CPU, cost a few objects a call.
	for _, c := range []struct {
		from gpumem.Kind
		mode copyMode
		most float64
	}{{gpumem.Pinned, nil, 0}, {gpumem.GPU, nil, 0}, {gpumem.Pinned, byEngines, 1}, {gpumem.Host, nil, 16}} {
		layers := r.separateLayers(gpumem.GPU, c.from, 4, len(rows), 16)
		var err error
		garbage := testing.AllocsPerRun(99, func() { err = cmp.Or(err, r.S.CopyRows(layers, rows, rows, c.mode...)) })
		if r.OK(err); garbage > c.most {
			t.Errorf("rows from %v with %d options make %v objects of garbage", c.from, len(c.mode), garbage)
		}
	}
}

func BenchmarkQueueRows(b *testing.B) {
	for _, layers := range []int{1, 64} {
		b.Run(fmt.Sprint(layers, " layers"), func(b *testing.B) {
			r, count := pairOn(b, testdev.Open(b)), 16384/layers
			pairs := r.separateLayers(gpumem.Pinned, gpumem.GPU, layers, 2*count, 16)
			dstRows, srcRows := shuffled(2*count, 1)[:count], shuffled(2*count, 2)[:count]
			for b.Loop() {
				err := r.S.CopyRows(pairs, dstRows, srcRows)
				b.StopTimer()
				r.OK(err, r.S.Sync(b.Context()))
				b.StartTimer()
			}
		})
	}
}
