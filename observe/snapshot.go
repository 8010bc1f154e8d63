package observe

import (
	"cmp"
	"io"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/internal/format/pickle"

	"github.com/gpumem/gpumem/internal/diag/callsite"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

// extent is a run of reserved memory, which PyTorch calls a segment.
type extent struct {
	addr, end uintptr
	stream    uintptr
	blocks    []event // live allocations, by address; PyTorch's format calls them blocks
}

// reservedExtents is the memory that the pools hold now. Other strategies have only live allocations to show.
func (h *History) reservedExtents() (extents []extent) {
	for _, a := range h.dev.Allocators() {
		if !slices.Contains(h.kinds, a.Kind()) {
			continue
		}
		segments, _ := a.Segments() // An allocator that is not a pool, or has just closed, has none.
		for i, s := range segments {
			if i == 0 || s.Region != segments[i-1].Region || s.Addr != extents[len(extents)-1].end {
				extents = append(extents, extent{addr: s.Addr})
			}
			last := &extents[len(extents)-1]
			if last.end = s.Addr + uintptr(s.Size); s.Stream != nil {
				last.stream = s.Stream.Handle()
			}
		}
	}
	return extents
}

// layOut puts the allocations that are live after the events into extents. The events and the extents were read at
// different moments, so an allocation may lie outside every extent; it then adds or widens one.
func (h *History) layOut(events []event) (merged []extent) {
	h.mu.Lock()
	extents, stopped := slices.Clone(h.extents), h.stopped
	h.mu.Unlock()
	if !stopped {
		extents = h.reservedExtents()
	}
	live := map[uintptr]event{}
	for _, e := range events {
		e.applyTo(live)
	}
	for e := range maps.Values(live) {
		extents = append(extents, extent{addr: e.Addr, end: e.Addr + uintptr(e.Size), stream: e.Stream, blocks: []event{e}})
	}
	slices.SortFunc(extents, func(a, b extent) int { return cmp.Or(cmp.Compare(a.addr, b.addr), cmp.Compare(b.end, a.end)) })
	for _, x := range extents {
		if last := len(merged) - 1; last >= 0 && x.addr < merged[last].end {
			merged[last].end, merged[last].blocks = max(merged[last].end, x.end), append(merged[last].blocks, x.blocks...)
		} else {
			merged = append(merged, x)
		}
	}
	return merged
}

// WriteSnapshot writes the history, and the memory that the pools hold at its end, as a PyTorch memory snapshot: a
// pickle of plain data for torch/cuda/_memory_viz.py. The device is always number 0 there.
func (h *History) WriteSnapshot(w io.Writer) error {
	const op = "write the snapshot"
	if err := h.checkWrite(w); err != nil {
		return fail(op, err)
	}
	events := h.events()
	p := snapshotWriter{Encoder: pickle.NewEncoder(w), stacks: pickle.Memo{}}
	p.Dict(func() {
		p.Text("segments")
		p.List(func() {
			for _, x := range h.layOut(events) {
				p.segment(x)
			}
		})
		p.Text("device_traces")
		p.List(func() {
			p.List(func() {
				for _, e := range events {
					p.event(e)
				}
			})
		})
		p.Text("external_annotations")
		p.List(func() {})
	})
	return fail(op, p.Close())
}

type snapshotWriter struct {
	*pickle.Encoder
	stacks pickle.Memo
}

func (p snapshotWriter) segment(x extent) {
	p.Dict(func() {
		var allocated, requested int
		p.Text("blocks")
		p.List(func() { allocated, requested = p.blocks(x) })
		p.IntField("device", 0)
		p.IntField("address", int64(x.addr))
		p.IntField("total_size", int64(x.end-x.addr))
		p.IntField("allocated_size", int64(allocated))
		p.IntField("active_size", int64(allocated))
		p.IntField("requested_size", int64(requested))
		p.IntField("stream", int64(x.stream))
		p.TextField("segment_type", "large")
		p.Text("segment_pool_id")
		p.Pair(0, 0)
		p.Text("is_expandable")
		p.False()
		p.frames(nil)
	})
}

// blocks writes the live blocks of x, and the gaps between them as inactive blocks.
func (p snapshotWriter) blocks(x extent) (allocated, requested int) {
	at := x.addr
	for i, e := range x.blocks {
		next := x.end
		if i+1 < len(x.blocks) {
			next = x.blocks[i+1].Addr
		}
		p.block(event{Addr: at}, int(e.Addr-at), "inactive")
		size := min(pool.Round(e.Size), int(next-e.Addr))
		p.block(e, size, "active_allocated")
		at, allocated, requested = e.Addr+uintptr(size), allocated+size, requested+e.Size
	}
	p.block(event{Addr: at}, int(x.end-at), "inactive")
	return allocated, requested
}

func (p snapshotWriter) block(e event, size int, state string) {
	if size == 0 {
		return
	}
	p.Dict(func() {
		p.IntField("address", int64(e.Addr))
		p.IntField("size", int64(size))
		p.IntField("requested_size", int64(e.Size))
		p.TextField("state", state)
		p.frames(e.stack)
	})
}

var snapshotActions = [...][]string{allocated: {"alloc"}, existing: {"alloc"}, freed: {"free_requested", "free_completed"}, failed: {"oom"}}

func (p snapshotWriter) event(e event) {
	for _, action := range snapshotActions[e.Action] {
		p.Dict(func() {
			p.TextField("action", action)
			if e.Action == failed {
				p.IntField("device_free", 0) // PyTorch's viewer requires the field, but the history lacks the figure.
			} else {
				p.IntField("addr", int64(e.Addr))
			}
			p.IntField("size", int64(e.Size))
			p.IntField("stream", int64(e.Stream))
			p.IntField("time_us", e.Time.UnixMicro())
			p.TextField("user_metadata", e.Allocator)
			p.frames(e.stack)
		})
	}
}

func (p snapshotWriter) frames(stack []uintptr) {
	p.Text("frames")
	p.Shared(p.stacks, callsite.Key(stack), func() {
		p.List(func() {
			for _, f := range callsite.Frames(stack) {
				p.Dict(func() {
					p.TextField("filename", f.File)
					p.IntField("line", int64(f.Line))
					p.TextField("name", f.Function)
				})
			}
		})
	})
}
