package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

// Take maps what is published under a name now, or fails with [ErrNotFound]. The tensor is read-only unless the owner
// allowed writing. It stays valid until it is freed or the client closes, even if the name is withdrawn or the owner
// dies. Free each result once, which releases it to the owner when this process's work on it has finished.
func (c *Client) Take(ctx context.Context, name string) (gpumem.Tensor, error) {
	var taken map[string]gpumem.Tensor
	err := checkName(name)
	if err == nil {
		taken, err = c.take(ctx, request{Op: opTake, Names: []string{name}})
	}
	t, ok := taken[name]
	if err == nil && !ok {
		err = errors.New("the owner's answer lacks it")
	}
	delete(taken, name)
	freeAll(taken)
	return t, fail(err, "take %.200q", name)
}

// TakeAll is Take for everything that is published at one moment, in one request.
func (c *Client) TakeAll(ctx context.Context) (map[string]gpumem.Tensor, error) {
	taken, err := c.take(ctx, request{Op: opTake, All: true})
	return taken, fail(err, "take all")
}

func (c *Client) take(ctx context.Context, r request) (map[string]gpumem.Tensor, error) {
	return call(ctx, c, func() (map[string]gpumem.Tensor, error) {
		if err := c.dev.Enter(); err != nil {
			return nil, err
		}
		defer c.dev.Exit()
		t := &takeResult{leases: c.leases, chunks: map[uint64]*mapping{}, tensors: map[string]gpumem.Tensor{}}
		err := c.exchange(r, t.add)
		for _, m := range t.chunks {
			c.leases.unref(m)
		}
		if err != nil {
			freeAll(t.tensors)
			return nil, err
		}
		return t.tensors, nil
	}, freeAll)
}

func freeAll(tensors map[string]gpumem.Tensor) {
	for _, t := range tensors {
		_ = t.Free() // Client.Close may have freed it already.
	}
}

// takeResult collects the frames of a reply to a take.
type takeResult struct {
	leases  *leaseTable
	chunks  map[uint64]*mapping // each with a reference
	tensors map[string]gpumem.Tensor
	err     error
}

// add maps one frame's chunks and tensors. After an error it still reads the frames, to release their leases.
func (t *takeResult) add(f *frame) error {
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
