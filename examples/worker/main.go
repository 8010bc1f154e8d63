// Worker keeps a model's weights and batches in Go, and has a PyTorch process run the model on them in place. It kills
// that process midway, and starts another, which goes on with nothing loaded again.
//
//	pip install torch ./python
//	go run ./examples/worker
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/share"
)

const (
	batches     = 8
	killAt      = batches / 2
	maxRestarts = 3
)

// service is what outlives the workers.
type service struct {
	stream        *gpumem.Stream
	pool          *gpumem.Allocator
	server        *share.Server
	socket        string
	input, output gpumem.Tensor
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute) // A worker that hangs must not hang its owner.
	defer cancel()
	folder, err := os.MkdirTemp("", "gpumem-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	dev, err := gpumem.Open("")
	if err != nil {
		return err
	}
	defer dev.Close()

	s := service{socket: filepath.Join(folder, "socket")}
	if s.stream, err = dev.NewStream(); err != nil {
		return err
	}
	if s.pool, err = dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true}); err != nil {
		return err
	}
	if s.server, err = share.Listen(dev, s.socket); err != nil {
		return err
	}

	m := newModel()
	for name, weights := range map[string]matrix{"hidden": m.hidden, "head": m.head} {
		t, err := s.publish(ctx, name, weights)
		if err != nil {
			return err
		}
		defer t.Free()
	}
	if s.input, err = s.publish(ctx, "input", randomMatrix(batchSize, features)); err != nil {
		return err
	}
	defer s.input.Free()
	if s.output, err = s.publish(ctx, "output", randomMatrix(batchSize, classes), share.WithWrite()); err != nil {
		return err
	}
	defer s.output.Free()
	return s.serve(ctx, m)
}

func (s *service) publish(ctx context.Context, name string, m matrix, opts ...share.PublishOption) (gpumem.Tensor, error) {
	t, err := s.pool.NewTensor(s.stream, dtype.Float32, m.rows, m.columns)
	if err != nil {
		return t, err
	}
	if err := gpumem.Upload(ctx, s.stream, t, m.values); err != nil {
		return t, errors.Join(err, t.Free())
	}
	return t, s.server.Publish(ctx, name, t, opts...)
}

// serve replaces each worker that dies, and gives the next one the batch that was lost.
func (s *service) serve(ctx context.Context, m model) error {
	queue := make([]matrix, batches)
	for i := range queue {
		queue[i] = randomMatrix(batchSize, features)
	}
	done := 0
	for life := 0; life <= maxRestarts; life++ {
		w, err := startWorker(ctx, s)
		if err != nil {
			return err
		}
		fmt.Printf("worker %d is ready\n", life)
		for ; done < batches; done++ {
			if life == 0 && done == killAt {
				w.kill()
			}
			if err = s.runBatch(ctx, w, m, queue[done]); err != nil {
				break
			}
			fmt.Printf("batch %d is right\n", done)
		}
		if exit := w.stop(); !errors.Is(err, share.ErrPeerGone) {
			return errors.Join(err, exit)
		}
		fmt.Printf("worker %d is gone\n", life)
	}
	return fmt.Errorf("the worker died %d times", maxRestarts+1)
}

// runBatch queues a whole round trip on the worker's stream, and waits only for the results.
func (s *service) runBatch(ctx context.Context, w *worker, m model, batch matrix) error {
	if err := gpumem.Upload(ctx, w.stream, s.input, batch.values); err != nil {
		return err
	}
	if err := w.channel.Signal(w.stream); err != nil {
		return err
	}
	if err := w.channel.Wait(w.stream); err != nil {
		return err
	}
	scores := make([]float32, s.output.Len())
	if err := gpumem.Download(ctx, w.stream, scores, s.output); err != nil {
		return err
	}
	return m.verify(batch, scores)
}
