package soak

import (
	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

var hostmapOps = []operation{
	{name: "hostmap/round-trip", weight: 4, run: withOne(anything, throughHostmap)},
}

type mapped struct{ hostmaps []*hostmap.Allocator }

func (w *worker) openHostmaps() {
	configs := []hostmap.Config{{Limit: 64 * mib}}
	if w.has(gpumem.Managed) {
		configs = append(configs, hostmap.Config{Limit: 64 * mib, Path: hostmap.Managed})
	}
	for _, cfg := range configs {
		w.hostmaps = append(w.hostmaps, must.Get(hostmap.New(w.ctx, w.dev, cfg)))
	}
}

func (w *worker) closeHostmaps() {
	for _, a := range w.hostmaps {
		w.ok(a.Close())
	}
}

// throughHostmap has each side read what the other wrote, and frees the block with work queued.
func throughHostmap(w *worker, it *item) bool {
	a, size := pick(w, w.hostmaps), w.upTo(4*small)
	block, err := a.Alloc(size)
	if !w.ok(err, gpumem.ErrOutOfMemory) {
		return false
	}
	p := piece{block.Buffer(), make([]byte, size)}
	w.scramble(p.want)
	must.Get(block.WriteAt(p.want, 0))
	w.ok(a.Flush(w.ctx, block.All()))
	w.copy(w.matched(p, it.piece))
	w.ok(a.Fetch(w.ctx, w.s, block.All()))
	got := make([]byte, size)
	must.Get(block.ReadAt(got, 0))
	w.ok(w.compare(got, p.want))

	if w.chance(2) {
		w.stall(w.s)
	}
	w.copy(w.matched(it.piece, p))
	return w.ok(block.Free())
}
