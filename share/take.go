package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

// Take maps what is published under a name now, or fails with [ErrNotFound]. The tensor is read-only unless the owner
// allowed writing. It stays valid until it is freed or the client closes, even if the name is withdrawn or the owner
// dies. Free each result once, which releases it to the owner when this process's work on it has finished.
func (c *Client) Take(ctx context.Context, name string) (gpumem.Tensor, error) {
	var taken Model
	err := checkName(name)
	if err == nil {
		taken, err = c.take(ctx, request{Op: opTake, Names: []string{name}})
	}
	t, ok := taken.Tensors[name]
	if err == nil && !ok {
		err = errors.New("the owner's answer lacks it")
	}
	delete(taken.Tensors, name)
	taken.discard()
	return t, fail(err, "take %.200q", name)
}

// TakeAll is Take for everything that is published at one moment, in one request. It never mixes two generations of a
// model, as several calls of Take can.
func (c *Client) TakeAll(ctx context.Context) (map[string]gpumem.Tensor, error) {
	taken, err := c.take(ctx, request{Op: opTake, All: true})
	return taken.Tensors, fail(err, "take all")
}

// TakeModel takes the named tensors of the client's model, or with no names all of them, together with the generation,
// metadata and config that belong to them. For tensors that were published one by one, the generation is 0.
//
// If the owner must load the model and finds no room for it, the error wraps [gpumem.ErrOutOfMemory].
func (c *Client) TakeModel(ctx context.Context, names ...string) (Model, error) {
	const op = "take the model"
	for _, name := range names {
		if err := checkName(name); err != nil {
			return Model{}, fail(err, op)
		}
	}
	taken, err := c.take(ctx, request{Op: opTake, Names: slices.Compact(slices.Sorted(slices.Values(names))), All: len(names) == 0, Describe: true})
	if err == nil && taken.Generation == 0 {
		taken.Metadata = c.Metadata() // An older owner sends it only in its greeting.
	}
	return taken, fail(err, op)
}

func (c *Client) take(ctx context.Context, r request) (Model, error) {
	return call(ctx, c, func() (Model, error) {
		if err := c.dev.Enter(); err != nil {
			return Model{}, err
		}
		defer c.dev.Exit()
		t := &takeResult{leases: c.leases, chunks: map[uint64]*mapping{}, tensors: map[string]gpumem.Tensor{}}
		err := c.exchange(r, t.add)
		for _, m := range t.chunks {
			c.leases.unref(m)
		}
		if err != nil {
			Model{Tensors: t.tensors}.discard()
			return Model{}, err
		}
		return Model{Tensors: t.tensors, Metadata: t.about.Metadata, Config: t.about.Config, Generation: t.about.Generation}, nil
	}, Model.discard)
}

// discard ignores errors, since Client.Close may have freed the tensors already.
func (m Model) discard() { _ = m.Free() }

// takeResult collects the frames of a reply to a take.
type takeResult struct {
	leases  *leaseTable
	chunks  map[uint64]*mapping // each with a reference
	tensors map[string]gpumem.Tensor
	about   description
	err     error
}

// add maps one frame's chunks and tensors. After an error it still reads the frames, to release their leases.
func (t *takeResult) add(f *frame) error {
	if f.Generation != 0 {
		t.about = f.description
	}
	t.err = cmp.Or(t.err, f.expectFiles(len(f.Chunks)))
	for i, chunk := range f.Chunks {
		if t.err == nil && t.chunks[chunk.ID] == nil {
			var m *mapping
			if m, t.err = t.leases.mapChunk(chunk, f.files[i]); t.err == nil {
				t.chunks[chunk.ID] = m
			}
		}
	}
	for _, info := range f.Tensors {
		if t.err != nil {
			t.leases.releaseUnused(info.Lease)
		} else if err := t.addTensor(info); err != nil {
			t.err = fmt.Errorf("%.200q: %w", info.Name, err)
		}
	}
	return t.err
}

// addTensor wraps one leased tensor. It releases the lease if it fails.
func (t *takeResult) addTensor(info tensorInfo) error {
	m := t.chunks[info.Chunk]
	elem, err := dtype.Parse(info.DType)
	if _, repeated := t.tensors[info.Name]; repeated || !m.holds(info) {
		err = errors.New("the owner sent it twice, or placed it outside the memory that it sent")
	}
	if err != nil {
		t.leases.releaseUnused(info.Lease)
		return err
	}
	b, err := t.leases.wrap(info, m)
	if err != nil {
		return err
	}
	tensor, err := gpumem.AsTensor(b, elem, info.Shape...)
	if err != nil {
		return errors.Join(err, b.Free())
	}
	t.tensors[info.Name] = tensor
	return nil
}
