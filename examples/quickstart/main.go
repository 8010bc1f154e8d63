// Quickstart puts a tensor on the GPU, changes a row and prints it. With no GPU it runs on host memory.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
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

	x, err := s.NewTensor(dtype.Float32, 2, 3)
	if err != nil {
		return err
	}
	defer x.Free()
	if err := gpumem.Upload(ctx, s, x, []float32{1, 2, 3, 4, 5, 6}); err != nil {
		return err
	}

	row, err := x.At(1) // a view; row.Ptr(s) and s.Handle() would go to any CUDA library
	if err != nil {
		return err
	}
	if err := gpumem.Fill(s, row, float32(0.5)); err != nil {
		return err
	}

	text, err := x.Text(ctx, s)
	if err != nil {
		return err
	}
	fmt.Printf("%v\n%s\n%v\n", x, text, dev.Stats())
	return nil
}
