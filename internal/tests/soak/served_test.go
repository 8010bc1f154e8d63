package soak

import (
	"encoding/json"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/share"
)

var servedOps = []operation{
	{name: "served/replace", weight: 2, run: replaceServed, require: feature(gpumem.FeatureSharing)},
	{name: "served/take", weight: 2, run: withOne(anything, takeServed), require: feature(gpumem.FeatureSharing)},
}

// servedName is the one model that all workers replace and take.
const servedName = "served"

// stretch is a part of the noise. A generation's config has one for each tensor, so any client knows what it must hold.
type stretch struct{ Start, Size int }

func (w *world) noiseAt(s stretch) []byte { return w.noise[s.Start:][:s.Size] }

// publishGeneration leaves the memory to the server. It returns the generation, or 0 if memory is short.
func (w *worker) publishGeneration() uint64 {
	contents, model := map[string]stretch{}, share.Model{Tensors: map[string]gpumem.Tensor{}}
	defer func() { w.ok(model.Free()) }()
	for i := range w.upTo(5) {
		name, size := fmt.Sprint("layer ", i), w.upTo(len(w.noise)/2)
		b, err := w.shareable.Alloc(w.s, size)
		if !w.ok(err, gpumem.ErrOutOfMemory) {
			return 0
		}
		contents[name] = stretch{w.rng.IntN(len(w.noise) - size), size}
		p := piece{b, w.noiseAt(contents[name])}
		model.Tensors[name] = p.tensor()
		if w.chance(4) {
			w.stall(w.s)
		}
		w.upload(p)
	}
	model.Config = must.Get(json.Marshal(contents))
	generation := must.Get(w.server.PublishModel(w.ctx, servedName, model))
	w.note("  generation %d is %s", generation, model.Config)
	return generation
}

func replaceServed(w *worker) bool {
	generation := w.publishGeneration()
	if generation == 0 {
		return false
	}
	seen := must.Get(w.follower.WaitForNewer(w.ctx, generation-1))
	w.expect(seen >= generation, "a client saw generation %d after %d was published", seen, generation)
	return true
}

// takeServed reads a generation after it has been replaced, and lets go of it with a copy still queued.
func takeServed(w *worker, witness *item) bool {
	model, err := w.follower.TakeModel(w.ctx)
	if !w.ok(err, gpumem.ErrOutOfMemory) {
		return false
	}
	w.note("  took generation %d, which is %s", model.Generation, model.Config)
	var contents map[string]stretch
	w.ok(json.Unmarshal(model.Config, &contents))
	w.expect(len(model.Tensors) == len(contents), "it has %d tensors", len(model.Tensors))
	w.publishGeneration()
	var last piece
	for name, s := range contents {
		last = piece{model.Tensors[name].Buffer(), w.noiseAt(s)}
		w.verify(last)
	}
	w.stall(w.s)
	w.copy(w.matched(witness.piece, last))
	w.ok(model.Free())
	w.verify(witness.piece)
	return true
}
