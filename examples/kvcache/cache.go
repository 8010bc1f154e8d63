package main

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

const layers, blockTokens, width = 4, 16, 128

// tier is the cache's blocks in one kind of memory. A block is the same row of every tensor.
type tier struct {
	memory  gpumem.Tensor
	tensors []gpumem.Tensor // views of memory: the keys and the values of each layer
	free    []int
}

func newTier(s *gpumem.Stream, kind gpumem.Kind, blocks int) (*tier, error) {
	memory, err := s.Device().Allocator(kind).NewTensor(s, dtype.Float32, 2*layers, blocks, blockTokens, width)
	if err != nil {
		return nil, err
	}
	t := &tier{memory: memory}
	for i := range 2 * layers {
		view, err := memory.At(i)
		if err != nil {
			return nil, errors.Join(err, memory.Free())
		}
		t.tensors = append(t.tensors, view)
	}
	for block := range blocks {
		t.free = append(t.free, block)
	}
	return t, nil
}

// sequence is the blocks of one request, in the order of their tokens.
type sequence struct {
	tier   *tier
	blocks []int
}

func (t *tier) take(blocks int) (sequence, error) {
	if blocks > len(t.free) {
		return sequence{}, fmt.Errorf("%d blocks are needed, and %d are free", blocks, len(t.free))
	}
	seq := sequence{t, t.free[:blocks:blocks]}
	t.free = t.free[blocks:]
	return seq, nil
}

// release makes the blocks free at once. Their next use is on the same stream, so it follows any copy that is queued.
func (seq sequence) release() { seq.tier.free = append(seq.tier.free, seq.blocks...) }

// copyTo queues a copy of every layer of the sequence in one call. Within its own tier, that is a fork.
func (seq sequence) copyTo(s *gpumem.Stream, to *tier) (sequence, error) {
	clone, err := to.take(len(seq.blocks))
	if err != nil {
		return sequence{}, err
	}
	pairs := make([]gpumem.TensorPair, len(to.tensors))
	for i := range pairs {
		pairs[i] = gpumem.TensorPair{Dst: to.tensors[i], Src: seq.tier.tensors[i]}
	}
	if err := s.CopyRows(pairs, clone.blocks, seq.blocks); err != nil {
		clone.release()
		return sequence{}, err
	}
	return clone, nil
}

// moveTo spills the sequence, or restores it.
func (seq *sequence) moveTo(s *gpumem.Stream, to *tier) error {
	moved, err := seq.copyTo(s, to)
	if err == nil {
		seq.release()
		*seq = moved
	}
	return err
}
