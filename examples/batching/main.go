// Batching is the loop of an inference server. It gathers the requests that are waiting into a batch, runs a kernel
// on it and scatters the answers, with three batches in flight so that upload, kernel and download overlap.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

const clients, requestsEach = 128, 20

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
	srv, err := newServer(dev)
	if err != nil {
		return err
	}

	requests := make(chan request, clients)
	errs := make([]error, clients)
	var asking sync.WaitGroup
	for id := range clients {
		asking.Go(func() { errs[id] = client(dev, id, requests) })
	}
	go func() {
		asking.Wait()
		close(requests)
	}()
	srv.serve(ctx, requests)
	if err := errors.Join(errs...); err != nil {
		return err
	}
	fmt.Printf("%s answered %d requests correctly in %d batches\n", dev.Info().Name, clients*requestsEach, srv.batches)
	return nil
}

// client sends its requests one after another, and checks each answer.
func client(dev *gpumem.Device, id int, requests chan<- request) error {
	in, question, err := pinnedRow(dev)
	if err != nil {
		return err
	}
	defer in.Free()
	out, answer, err := pinnedRow(dev)
	if err != nil {
		return err
	}
	defer out.Free()

	done := make(chan error, 1)
	for n := range requestsEach {
		for i := range question {
			question[i] = float32((id*requestsEach+n)*width + i)
		}
		requests <- request{in, out, done}
		if err := <-done; err != nil {
			return err
		}
		for i, got := range answer {
			if want := 2*question[i] + 1; got != want {
				return fmt.Errorf("client %d, request %d: value %d is %g, not %g", id, n, i, got, want)
			}
		}
	}
	return nil
}

func pinnedRow(dev *gpumem.Device) (gpumem.Tensor, []float32, error) {
	row, err := dev.Allocator(gpumem.Pinned).NewTensor(nil, dtype.Float32, width)
	if err != nil {
		return row, nil, err
	}
	values, err := gpumem.Values[float32](row)
	return row, values, err
}
