package gpumem_test

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// blockCopies copies each block of src to the same place in dst, in a shuffled order.
func blockCopies(tb testing.TB, dst, src gpumem.Buffer, size int) (copies []gpumem.Copy) {
	for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(dst.Len() / size) {
		copies = append(copies, gpumem.Copy{Dst: need(dst.Slice(i*size, size))(tb), Src: need(src.Slice(i*size, size))(tb)})
	}
	return copies
}

// batchMatchesSlices copies each of the sizes between every pair of the kinds, at any alignment, in one batch.
func (r streamPair) batchMatchesSlices(kinds []gpumem.Kind, sizes []int, opts ...gpumem.CopyOption) {
	random := rand.New(rand.NewPCG(3, uint64(len(sizes))))
	total := 0
	for _, size := range sizes {
		total += size + 32
	}
	var copies []gpumem.Copy
	var checks []func()
	sources, contents := make([]gpumem.Buffer, len(kinds)), make([][]byte, len(kinds))
	for i, kind := range kinds {
		sources[i] = r.Alloc(kind, total)
		contents[i] = r.scribble(sources[i])
	}
	for _, kind := range kinds {
		dst := r.Alloc(kind, total*len(kinds))
		want, at := r.scribble(dst), 0
		for i, src := range sources {
			for _, size := range sizes {
				from := random.IntN(total - size + 1)
				at += random.IntN(32)
				copies = append(copies, gpumem.Copy{Dst: r.View(dst, at, size), Src: r.View(src, from, size)})
				at += copy(want[at:], contents[i][from:from+size])
			}
		}
		checks = append(checks, func() { r.Holds(dst, want) })
	}
	random.Shuffle(len(copies), func(i, j int) { copies[i], copies[j] = copies[j], copies[i] })
	r.OK(r.S.CopyBatchWith(copies, opts...))
	for _, check := range checks {
		check()
	}
}

func TestCopyBatchOfAnySizesAndKinds(t *testing.T) {
	small := []int{0, 16<<10 - 1, 16 << 10, 16<<10 + 1, 70_001}
	for size := range 200 {
		small = append(small, size)
	}
	rigs := map[string]func(*testing.T) streamPair{
		"device":  newPair,
		"standin": func(t *testing.T) streamPair { return standInPair(t, standin.New(t, standin.Config{}), 0) },
	}
	for name, open := range rigs {
		t.Run(name, func(t *testing.T) {
			r := open(t)
			r.batchMatchesSlices(everyKind, small)
			r.batchMatchesSlices([]gpumem.Kind{gpumem.GPU}, []int{5})
			const justSmall = 2<<20 - 1 // five of them need two rounds of packing
			r.batchMatchesSlices([]gpumem.Kind{gpumem.GPU, gpumem.Host},
				[]int{justSmall, justSmall, justSmall, justSmall, justSmall, justSmall + 1, pastBounce, 7})
			r.OK(r.S.CopyBatch(nil))
		})
	}
}

func TestCopyBatchOfManyBuffers(t *testing.T) {
	r := newPair(t)
	const buffers = 300
	src := r.Alloc(gpumem.Pinned, buffers*64)
	want := r.scribble(src)
	dsts := make([]gpumem.Buffer, buffers)
	var copies []gpumem.Copy
	for _, part := range [][2]int{{8, 0}, {0, 8}, {32, 32}, {8, 24}} {
		for i := range dsts {
			if dsts[i].Len() == 0 {
				dsts[i] = r.Alloc(gpumem.GPU, 64)
			}
			copies = append(copies, gpumem.Copy{Dst: r.View(dsts[i], part[0], part[1]), Src: r.View(src, i*64+part[0], part[1])})
		}
	}
	r.OK(r.S.CopyBatch(copies))
	for i, dst := range dsts {
		r.Holds(dst, want[i*64:][:64])
	}
}

func TestCopyBatchKeepsStreamOrder(t *testing.T) {
	r := newPair(t)
	for _, to := range everyKind {
		for _, from := range everyKind {
			r.run(fmt.Sprint(to, " from ", from), func(r streamPair) {
				dst, src := r.Alloc(to, 4096), r.Alloc(from, 4096)
				want := r.scribble(src)
				r.inOrder(dst, func() { r.OK(r.S.CopyBatch(blockCopies(r, dst, src, 256))) })
				r.Holds(dst, want)
			})
		}
	}
}

func TestQueuedBatchesKeepTheirTablesAndBuffers(t *testing.T) {
	r := newPair(t)
	const batches, size = 20, 1024
	dst, src := r.Alloc(gpumem.GPU, batches*size), r.Alloc(gpumem.Pinned, batches*size)
	r.OK(r.Dev.Preload(), r.S.CopyBatch(blockCopies(t, dst, src, 64)))
	want := r.scribble(src)
	r.Sync(r.S)
	resume := r.Stall(r.S)
	for i := range batches {
		copies := blockCopies(t, r.View(dst, i*size, size), r.View(src, i*size, size), 64)
		r.OK(r.S.CopyBatch(copies))
		clear(copies)
	}
	r.OK(src.Free())
	clear(need(r.Alloc(gpumem.Pinned, batches*size).Bytes())(t))
	resume()
	r.Holds(dst, want)
}

func TestRefusedBatchQueuesNothing(t *testing.T) {
	r := newPair(t)
	dst, src, spare := r.Alloc(gpumem.GPU, 1024), r.Alloc(gpumem.GPU, 1024), r.Alloc(gpumem.GPU, 512)
	freed, foreign := r.Alloc(gpumem.GPU, 8), newPair(t).Alloc(gpumem.GPU, 8)
	r.OK(freed.Free())
	reborn := r.Alloc(gpumem.GPU, 8) // takes over the freed buffer's record
	cutOff := r.View(spare, 500, 8)
	spare = need(spare.Resize(r.S, 100))(t)
	readOnly := r.Own(r.Dev.Wrap(r.Ptr(spare), 8, gpumem.WithReadOnly()))
	from, to := r.View(src, 0, 8), r.View(spare, 0, 8)
	want := r.scribble(dst)
	r.scribble(src)
	good := append(blockCopies(t, dst, src, 64), gpumem.Copy{Dst: reborn, Src: from}, gpumem.Copy{Dst: r.View(spare, 64, 8), Src: from})
	for name, c := range map[string]struct {
		gpumem.Copy
		cause any
	}{
		"freed":       {gpumem.Copy{Dst: freed, Src: from}, gpumem.ErrFreed},
		"zero":        {gpumem.Copy{}, "zero value"},
		"foreign":     {gpumem.Copy{Dst: to, Src: foreign}, "another device"},
		"read-only":   {gpumem.Copy{Dst: readOnly, Src: from}, gpumem.ErrReadOnly},
		"resized":     {gpumem.Copy{Dst: cutOff, Src: from}, "resized"},
		"lengths":     {gpumem.Copy{Dst: to, Src: src}, "1024 bytes and the destination 8"},
		"two writers": {gpumem.Copy{Dst: r.View(dst, 1016, 8), Src: from}, "write the same bytes"},
		"chained":     {gpumem.Copy{Dst: to, Src: r.View(dst, 5, 8)}, "reads bytes that copy"},
		"shifted":     {gpumem.Copy{Dst: to, Src: r.View(spare, 7, 8)}, "overlap"},
	} {
		r.run(name, func(r streamPair) {
			r.refused(r.S.CopyBatch(append(good, c.Copy)), c.cause, " 18")
			r.Holds(dst, want)
		})
	}
	r.OK(r.S.CopyBatch(append(good, gpumem.Copy{Dst: dst, Src: dst})))
	r.refused((*gpumem.Stream)(nil).CopyBatch(good), "stream is nil")
}

func TestWarmBatchIsOneLaunchWithNoGarbage(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	r := standInPair(t, lib, 0)
	copies := blockCopies(t, r.Alloc(gpumem.GPU, 1<<16), r.Alloc(gpumem.Pinned, 1<<16), 64)
	r.equal("loads before the first batch", lib.Calls("cuModuleLoadDataEx"), 0)
	var err error
	garbage := testing.AllocsPerRun(99, func() { err = cmp.Or(err, r.S.CopyBatch(copies)) })
	r.OK(err)
	r.equal("loads, launches and copies",
		[]int{lib.Calls("cuModuleLoadDataEx"), lib.Calls("cuLaunchKernel"), lib.Calls("cuMemcpyAsync")}, []int{1, 100, 0})
	// The race detector makes sync.Pool drop items.
	if garbage > 0 && !standin.Race() {
		t.Errorf("a batch makes %v objects of garbage", garbage)
	}
}

// copyCounts is the launches, lists and 2-D copies that the back end has been asked for. The driver's own counts would
// depend on addresses, since the back end cuts copies where a registration may end.
type copyCounts struct{ launches, lists, rectangles int }

func countingPair(t *testing.T, lib *standin.Driver) (r streamPair, count func(queue func()) copyCounts) {
	dev, wrapper, err := testdev.OpenWith("cuda:0", testdev.Options{Library: lib.Path}, nil)
	r = pairOn(t, need(dev, err)(t))
	t.Cleanup(func() { r.OK(dev.Close()) })
	return r, func(queue func()) (counts copyCounts) {
		counters := map[string]*int{"Launch": &counts.launches, "CopyBatch": &counts.lists, "CopyRows": &counts.rectangles}
		wrapper.FailWhen(func(method string) error {
			if counter := counters[method]; counter != nil {
				*counter++
			}
			return nil
		})
		defer wrapper.FailWhen(nil)
		queue()
		return counts
	}
}

func TestBatchByEnginesOfAnyKinds(t *testing.T) {
	lib := standin.New(t, standin.Config{Missing: "cuLaunchKernel"})
	for _, r := range []streamPair{newPair(t), standInPair(t, lib, 0)} {
		r.batchMatchesSlices(everyKind, []int{0, 1, 17, 4099}, byEngines...)
	}
}

func TestBatchTakesTheCheaperWay(t *testing.T) {
	const count, kib = 16, 1 << 10
	launch, list := copyCounts{launches: 1}, copyCounts{lists: 1}
	for _, version := range []int{12000, 12080, 13000} {
		lib := standin.New(t, standin.Config{Version: version})
		r, counted := countingPair(t, lib)
		for _, c := range []struct {
			from            gpumem.Kind
			size            int
			mode            copyMode
			batched, looped copyCounts
		}{
			{gpumem.Pinned, 16 * kib, nil, launch, launch},
			{gpumem.Pinned, 128 * kib, nil, list, launch},
			{gpumem.Pinned, 256 * kib, nil, list, list},
			{gpumem.GPU, 256 * kib, nil, launch, launch},
			{gpumem.GPU, 16, byEngines, list, list},
		} {
			dst, src := r.Alloc(gpumem.GPU, count*c.size), r.Alloc(c.from, count*c.size)
			name, copies := fmt.Sprint(version, ": ", c.size, " bytes from ", c.from), blockCopies(t, dst, src, c.size)
			queue := func() { r.OK(r.S.CopyBatchWith(copies, c.mode...)) }
			if version < 12080 {
				c.batched = c.looped
			}
			want := r.scribble(src)
			r.equal(name, counted(queue), c.batched)
			r.Holds(dst, want)

			var g *gpumem.Graph
			r.equal(name+" in a capture", counted(func() { g = r.capture(queue) }), c.looped)
			want = r.scribble(src)
			r.OK(g.Launch(r.S), g.Close())
			r.Holds(dst, want)
		}
		r.equal(fmt.Sprint(version, " made batches"), lib.Calls("cuMemcpyBatchAsync") > 0, version >= 12080)
	}
}

func TestALongBatchDoesNotFillTheDriversQueue(t *testing.T) {
	const count, size = 256, 128 << 10
	r, counted := countingPair(t, standin.New(t, standin.Config{Version: 13000}))
	dst, src := r.Alloc(gpumem.GPU, count*size), r.Alloc(gpumem.Pinned, count*size)
	copies := blockCopies(t, dst, src, size)
	r.equal("half of it", counted(func() { r.OK(r.S.CopyBatch(copies[:count/2])) }), copyCounts{lists: 1})
	r.equal("all of it", counted(func() { r.OK(r.S.CopyBatch(copies)) }), copyCounts{launches: 1})
}

func TestBatchByEnginesIsRefusedWhereAGraphNeedsAKernel(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		gpu, dst, src := r.zeroed(gpumem.GPU, 8), r.Alloc(gpumem.Pinned, 8), r.Alloc(gpumem.Pinned, 8)
		r.Write(src, bytes.Repeat([]byte{1}, 8))
		g := r.capture(func() {
			err := r.S.CopyBatchWith([]gpumem.Copy{{Dst: gpu, Src: src}, {Dst: dst, Src: src}}, byEngines...)
			r.refused(err, gpumem.ErrCapturing, "WithCopyEngines")
		})
		r.OK(g.Launch(r.S), g.Close())
		r.holdsOnly(gpu, 0)
	})
}

func BenchmarkQueueBatch(b *testing.B) {
	dev := testdev.Open(b)
	s := testdev.NewStream(b, dev)
	const count, size = 4096, 16
	dst, src := need(s.Alloc(count*size))(b), need(dev.Allocator(gpumem.Pinned).Alloc(s, count*size))(b)
	defer dst.Free()
	defer src.Free()
	copies := blockCopies(b, dst, src, size)
	for b.Loop() {
		err := s.CopyBatch(copies)
		b.StopTimer()
		if err = cmp.Or(err, s.Sync(b.Context())); err != nil {
			b.Fatal(err)
		}
		b.StartTimer()
	}
	b.ReportMetric(float64(b.Elapsed())/float64(b.N*count), "ns/copy")
}
