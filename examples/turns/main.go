// Turns serves three models under a budget that fits one. Each has a pool of its own, wakes when the budget has room,
// answers, and goes back to sleep. Its weights never change address, so kernels and graphs that name them stay valid.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

const (
	rows, width = 2048, 1024 // of float32: 8 MiB
	budgetBytes = 12 << 20
	turnsEach   = 4
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	dev, err := gpumem.Open("")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	budget, err := gpumem.NewBudget(budgetBytes)
	if err != nil {
		return err
	}

	names := []string{"chat", "code", "embed"}
	group, ctx := errgroup.WithContext(ctx)
	for id, name := range names {
		group.Go(func() error { return serve(ctx, dev, budget, name, id) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	fmt.Printf("%s ran %d models of %d MiB for %d turns each with their weights intact; the peak was %d of %d MiB\n",
		dev.Info().Name, len(names), rows*width*4>>20, turnsEach, budget.PeakReserved()>>20, budget.Limit()>>20)
	return nil
}

// model is a table of embeddings.
type model struct {
	id      int
	stream  *gpumem.Stream
	weights gpumem.Tensor
	address uintptr
}

func serve(ctx context.Context, dev *gpumem.Device, budget *gpumem.Budget, name string, id int) error {
	pool, err := dev.NewAllocator(gpumem.AllocatorConfig{Name: name, Budget: budget})
	if err != nil {
		return err
	}
	m := &model{id: id}
	if m.stream, err = dev.NewStream(); err != nil {
		return err
	}
	memory, err := pool.AllocWait(ctx, m.stream, rows*width*4)
	if err != nil {
		return err
	}
	defer memory.Free()
	if err := m.load(ctx, memory); err != nil {
		return err
	}
	for turn := range turnsEach {
		// Keeping the pinned copy spares the next Sleep from pinning memory again.
		if err := pool.Sleep(ctx, gpumem.WithKeptCopy()); err != nil {
			return err
		}
		if err := pool.WakeWait(ctx); err != nil {
			return err
		}
		if err := m.lookUp(ctx, turn*(rows-1)/(turnsEach-1)); err != nil {
			return fmt.Errorf("%s, turn %d: %w", name, turn, err)
		}
	}
	return nil
}

func (m *model) weight(i int) float32 { return float32(m.id*rows*width + i) }

func (m *model) load(ctx context.Context, memory gpumem.Buffer) (err error) {
	if m.weights, err = gpumem.AsTensor(memory, dtype.Float32, rows, width); err != nil {
		return err
	}
	if m.address, err = m.weights.Ptr(m.stream); err != nil {
		return err
	}
	values := make([]float32, rows*width)
	for i := range values {
		values[i] = m.weight(i)
	}
	return gpumem.Upload(ctx, m.stream, m.weights, values)
}

// lookUp stands for inference, and checks what it reads.
func (m *model) lookUp(ctx context.Context, token int) error {
	address, err := m.weights.Ptr(m.stream)
	if err != nil {
		return err
	}
	if address != m.address {
		return fmt.Errorf("the weights moved from %#x to %#x", m.address, address)
	}
	row, err := m.weights.At(token)
	if err != nil {
		return err
	}
	embedding := make([]float32, width)
	if err := gpumem.Download(ctx, m.stream, embedding, row); err != nil {
		return err
	}
	for i, got := range embedding {
		if want := m.weight(token*width + i); got != want {
			return fmt.Errorf("value %d of token %d is %g, not %g", i, token, got, want)
		}
	}
	return nil
}
