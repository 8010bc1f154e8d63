package soak

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/drivertest"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var computeOps = []operation{
	{name: "compute/run", weight: 10, run: runFunction},
	{name: "compute/kernel", weight: 8, run: withOne(notHost, launchKernel), require: feature(gpumem.FeatureKernels)},
	{name: "compute/graph", weight: 5, run: withTwo(notHost, replayGraph)},
}

// runFunction checks the contents in stream order, and then changes them.
func runFunction(w *worker) bool {
	found := w.some(1, func(it *item) bool { return w.onHost || it.buf.Kind() != gpumem.GPU })
	if found == nil {
		return false
	}
	p := w.part(found[0].piece)
	before := bytes.Clone(p.want)
	w.scramble(p.want)
	after := bytes.Clone(p.want)
	return w.do(func() error {
		return w.s.Run(func(data [][]byte) error {
			err := w.compare(data[0], before)
			if err != nil {
				w.t.Errorf("%s, in Run: %v", w.name, err) // The stream may be closed before its next Sync.
			}
			copy(data[0], after)
			return err
		}, p.buf)
	})
}

func (w *worker) loadKernel() {
	if w.dev.Require(gpumem.FeatureKernels) == nil {
		w.echo = must.Get(must.Get(w.dev.LoadModule([]byte(drivertest.PTX))).Kernel("echo"))
	}
}

// echoed is the bytes that the kernel spans.
const echoed = 28

// echoInto chooses where in p the kernel will write its arguments. Both results are nil if there is no room or no kernel.
func (w *worker) echoInto(p piece) (launch func() error, model func()) {
	if p = w.aligned(p); w.echo == nil || len(p.want) < echoed {
		return nil, nil
	}
	out := p.slice(w.rng.IntN(len(p.want)-echoed+1)&^7, echoed)
	w.note("  echo into %v", out.buf)
	a, b, c, d := uint8(w.rng.Uint32()), uint16(w.rng.Uint32()), w.rng.Float32(), w.rng.Uint64()
	e := [3]uint32{w.rng.Uint32(), w.rng.Uint32(), w.rng.Uint32()}
	oneThread := gpumem.LaunchConfig{Grid: gpumem.Dim3{X: 1}, Block: gpumem.Dim3{X: 1}}
	return func() error { return w.s.Launch(w.echo, oneThread, out.buf, a, b, c, d, e) }, func() {
		out.want[0] = a
		binary.LittleEndian.PutUint16(out.want[2:], b)
		binary.LittleEndian.PutUint32(out.want[4:], math.Float32bits(c))
		binary.LittleEndian.PutUint64(out.want[8:], d)
		must.Get(binary.Encode(out.want[16:], binary.LittleEndian, e))
	}
}

func launchKernel(w *worker, it *item) bool {
	launch, model := w.echoInto(it.piece)
	if launch == nil {
		return false
	}
	model()
	return w.do(launch)
}

// replayGraph copies through memory that only the graph keeps, and ends by reading a source that has been freed.
func replayGraph(w *worker, dstItem, srcItem *item) bool {
	dst, src := w.matched(dstItem.piece, srcItem.piece)
	launch, model := w.echoInto(dst)
	from := pick(w, []*source{w.spacious, w.pressed[0], w.sleeper})
	var graph *gpumem.Graph
	capture := func() error {
		scratch, err := from.Alloc(w.s, len(src.want))
		if err != nil {
			return err
		}
		err = errors.Join(scratch.CopyFrom(w.s, src.buf), dst.buf.CopyFrom(w.s, scratch), scratch.Free())
		if err == nil && launch != nil {
			err = launch()
		}
		return err
	}
	if !w.do(func() (err error) { graph, err = w.s.Capture(capture); return err }, gpumem.ErrOutOfMemory) {
		return false
	}
	replay := func() {
		w.do(func() error { return graph.Launch(w.s) })
		if copy(dst.want, src.want); model != nil {
			model()
		}
	}
	replay()
	w.verify(dst)
	w.write(src)
	w.free(srcItem)
	allocate(w)
	w.aside(func() {
		w.stall(w.s)
		replay()
	})
	return w.ok(graph.Close())
}
