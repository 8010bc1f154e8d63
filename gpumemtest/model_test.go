package gpumemtest_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// node is a vertex of the happens-before graph. A nil node is the beginning of time.
type node struct{ after []*node }

func (n *node) ancestors(found map[*node]bool) map[*node]bool {
	if n != nil && !found[n] {
		found[n] = true
		for _, earlier := range n.after {
			earlier.ancestors(found)
		}
	}
	return found
}

// cells is a buffer of 64 bytes, with every access that has ever been made to it.
type cells struct {
	gpumem.Buffer
	past  []touch
	users map[*lane]bool
	moved *node
}

type touch struct {
	of    *cells
	bytes uint64 // a bit for each
	write bool
	lane  *lane
	node  *node
}

type lane struct {
	*gpumem.Stream
	last *node
}

type point struct {
	*gpumem.Event
	node *node
}

// model does each step on the device and in a graph, which it searches in full.
type model struct {
	*checked
	rand    *rand.Rand
	lanes   []*lane
	buffers []*cells
	events  []*point
	cpu     *node
	want    int // races so far: one for each access and each other stream that it conflicts with

	graph      *gpumem.Graph
	captured   []touch
	lastLaunch *node
	resumes    []func()
}

func pick[T any](m *model, from []T) T { return from[m.rand.IntN(len(from))] }

func (m *model) newCells() *cells {
	return &cells{Buffer: m.Own(pick(m, m.lanes).Alloc(size)), users: map[*lane]bool{}}
}

func (m *model) queue(l *lane, after ...*node) *node {
	l.last = &node{after: append(after, l.last, m.cpu)}
	return l.last
}

func (m *model) await(n *node) { m.cpu = &node{after: []*node{m.cpu, n}} }

func (m *model) touch(l *lane, touches ...touch) {
	for _, t := range touches {
		t.of.users[l] = true
		m.queue(l, t.of.moved)
	}
	ordered := l.last.ancestors(map[*node]bool{})
	for _, t := range touches {
		rivals := map[*lane]bool{}
		for _, old := range t.of.past {
			if old.bytes&t.bytes != 0 && (old.write || t.write) && !ordered[old.node] {
				rivals[old.lane] = true
			}
		}
		m.want += len(rivals)
		t.lane, t.node = l, l.last
		t.of.past = append(t.of.past, t)
	}
}

func (m *model) part(c *cells, length int, write bool) (gpumem.Buffer, touch) {
	offset := m.rand.IntN(size - length + 1)
	return m.View(c.Buffer, offset, length), touch{of: c, bytes: (1<<length - 1) << offset, write: write}
}

func (m *model) resume() {
	for _, resume := range m.resumes {
		resume()
	}
}

// copyRows treats each half of x and y as a layer of four rows of 8 bytes.
func (m *model) copyRows(l *lane, x, y *cells) {
	const half, aRowOfEach = size / 2, 0xff_000000ff
	var layers []gpumem.TensorPair
	for _, at := range []int{0, half} {
		layers = append(layers, gpumem.TensorPair{Dst: m.tensor(m.View(x.Buffer, at, half), 4, 8), Src: m.tensor(m.View(y.Buffer, at, half), 4, 8)})
	}
	dstRows, srcRows := m.rand.Perm(4)[:2], []int{m.rand.IntN(4), m.rand.IntN(4)}
	written, read := touch{of: x, write: true}, touch{of: y}
	for i := range dstRows {
		written.bytes, read.bytes = written.bytes|aRowOfEach<<(8*dstRows[i]), read.bytes|aRowOfEach<<(8*srcRows[i])
	}
	m.OK(l.CopyRows(layers, dstRows, srcRows))
	m.touch(l, written, read)
}

func (m *model) step() {
	l, e, length := pick(m, m.lanes), pick(m, m.events), 1+m.rand.IntN(24)
	m.rand.Shuffle(len(m.buffers), func(i, j int) { m.buffers[i], m.buffers[j] = m.buffers[j], m.buffers[i] })
	x, y := m.buffers[0], m.buffers[1]
	dst, written := m.part(x, length, true)
	src, read := m.part(y, length, false)
	switch m.rand.IntN(21) {
	case 20:
		m.copyRows(l, x, y)
	case 0:
		m.OK(dst.Fill(l.Stream, 1))
		m.touch(l, written)
	case 1:
		m.OK(dst.CopyFrom(l.Stream, src))
		m.touch(l, written, read)
	case 2:
		m.OK(l.Run(nothing, dst, src.AsReadOnly()))
		m.touch(l, written, read)
	case 3:
		copies := []gpumem.Copy{{Dst: dst, Src: src}}
		otherDst, otherWritten := m.part(x, length, true)
		if otherSrc, otherRead := m.part(y, length, false); otherWritten.bytes&written.bytes == 0 {
			copies = append(copies, gpumem.Copy{Dst: otherDst, Src: otherSrc})
			written.bytes, read.bytes = written.bytes|otherWritten.bytes, read.bytes|otherRead.bytes
		}
		m.OK(l.CopyBatch(copies))
		m.touch(l, written, read)
	case 4:
		const twoColumns = 0x0303030303030303
		block := gpumem.Block{Dim: 1, DstStart: m.rand.IntN(7), SrcStart: m.rand.IntN(7), Count: 2}
		m.OK(m.tensor(x.Buffer, 8, 8).CopyBlock(l.Stream, m.tensor(y.Buffer, 8, 8), block))
		written.bytes, read.bytes = twoColumns<<block.DstStart, twoColumns<<block.SrcStart
		m.touch(l, written, read)
	case 5:
		m.resume()
		m.upload(l.Stream, dst)
		m.touch(l, written)
	case 6:
		m.resume()
		m.On(l.Stream).Read(src)
		m.touch(l, read)
		m.await(l.last)
	case 7:
		m.resume()
		m.OK(l.Sync(m.Ctx))
		m.await(l.last)
	case 8:
		m.resume()
		m.OK(e.Sync(m.Ctx))
		m.await(e.node)
	case 9:
		if done, _ := e.Done(); done {
			m.await(e.node)
		}
	case 10, 11:
		m.OK(l.Record(e.Event))
		e.node = m.queue(l)
	case 12, 13, 14:
		m.OK(l.Wait(e.Event))
		m.queue(l, e.node)
	case 15:
		m.resumes = append(m.resumes, gpumemtest.Stall(m, l.Stream))
	case 16:
		m.OK(x.Free())
		m.buffers[0] = m.newCells()
	case 17:
		m.move(l, x)
	case 18:
		m.OK(l.Close())
		m.lanes[slices.Index(m.lanes, l)] = &lane{Stream: m.NewStream()}
	case 19:
		if m.graph == nil {
			m.graph = m.capture(l.Stream, func() error { return dst.CopyFrom(l.Stream, src) })
			m.captured = []touch{written, read}
			return
		}
		m.OK(m.graph.Launch(l.Stream))
		m.queue(l, m.lastLaunch)
		m.touch(l, m.captured...)
		m.lastLaunch = l.last
	}
}

// move keeps the history, since the ordering alone must explain why it no longer matters.
func (m *model) move(l *lane, c *cells) {
	if slices.ContainsFunc(m.captured, func(t touch) bool { return t.of == c }) {
		return
	}
	m.Own(c.Resize(l.Stream, c.Cap()+1))
	for user := range c.users {
		m.queue(l, user.last)
	}
	c.moved, c.users = m.queue(l, c.moved), map[*lane]bool{l: true}
}

func TestAgainstABruteForceModel(t *testing.T) {
	onHost(t)
	const seeds, steps = 200, 200
	races := 0
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			got := 0
			m := &model{checked: &checked{Rig: testdev.Rig{Dev: testdev.Open(t)}.For(t)}, rand: rand.New(rand.NewPCG(seed, 0))}
			must.Get((*core.Device)(m.Dev).Observe(core.Observer{Race: func(streamrace.Race) { got++ }}))
			for range 2 + seed%3 {
				m.lanes = append(m.lanes, &lane{Stream: m.NewStream()})
				m.buffers = append(m.buffers, m.newCells())
				m.events = append(m.events, &point{Event: m.record(m.lanes[0].Stream)})
			}
			for step := range steps {
				if m.step(); got != m.want {
					t.Fatalf("after step %d the checker has found %d races and the model %d", step, got, m.want)
				}
			}
			races += got
		})
	}
	if t.Logf("%d races in %d steps", races, seeds*steps); races < seeds {
		t.Error("the programs are too tame to test anything")
	}
}
