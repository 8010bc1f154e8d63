// Kvcache keeps a paged KV cache that is too small for its requests. It spills one to pinned memory to make room for
// another, restores it to other blocks, and forks it. With no GPU it runs on host memory.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"slices"

	"github.com/gpumem/gpumem"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	dev, err := gpumem.Open("")
	if err != nil {
		return err
	}
	defer dev.Close()
	s, err := dev.NewStream()
	if err != nil {
		return err
	}
	gpu, err := newTier(s, gpumem.GPU, 8)
	if err != nil {
		return err
	}
	defer gpu.memory.Free()
	spill, err := newTier(s, gpumem.Pinned, 32)
	if err != nil {
		return err
	}
	defer spill.memory.Free()
	if err := dev.Preload(); err != nil {
		return err
	}
	return serve(ctx, s, gpu, spill)
}

func serve(ctx context.Context, s *gpumem.Stream, gpu, spill *tier) error {
	const chatID, urgentID = 1, 2
	chat, err := prefill(s, gpu, chatID, 3)
	if err != nil {
		return err
	}
	fmt.Println("prefilled blocks", chat.blocks)

	if err := chat.moveTo(s, spill); err != nil {
		return err
	}
	urgent, err := prefill(s, gpu, urgentID, 7)
	if err != nil {
		return err
	}
	fmt.Println("spilled them for a request in", urgent.blocks)
	urgent.release()

	if err := chat.moveTo(s, gpu); err != nil {
		return err
	}
	fork, err := chat.copyTo(s, gpu)
	if err != nil {
		return err
	}
	if err := errors.Join(verify(ctx, s, chat, chatID), verify(ctx, s, fork, chatID)); err != nil {
		return err
	}
	fmt.Println("restored them to", chat.blocks, "and forked them to", fork.blocks, "with every layer intact")
	return nil
}

// eachBlock calls visit with each block of each tensor, and a value that no other has.
func (seq sequence) eachBlock(id int, visit func(block gpumem.Tensor, value float32) error) error {
	for layer, tensor := range seq.tier.tensors {
		for position, row := range seq.blocks {
			block, err := tensor.At(row)
			if err == nil {
				err = visit(block, float32(id*10_000+layer*100+position))
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// prefill stands in for a model's attention kernels.
func prefill(s *gpumem.Stream, t *tier, id, blocks int) (sequence, error) {
	seq, err := t.take(blocks)
	if err != nil {
		return seq, err
	}
	return seq, seq.eachBlock(id, func(block gpumem.Tensor, value float32) error { return gpumem.Fill(s, block, value) })
}

func verify(ctx context.Context, s *gpumem.Stream, seq sequence, id int) error {
	got := make([]float32, blockTokens*width)
	return seq.eachBlock(id, func(block gpumem.Tensor, want float32) error {
		err := gpumem.Download(ctx, s, got, block)
		if err == nil && slices.ContainsFunc(got, func(value float32) bool { return value != want }) {
			err = fmt.Errorf("a block that held only %v has changed", want)
		}
		return err
	})
}
