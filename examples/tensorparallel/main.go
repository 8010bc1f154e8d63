// Tensorparallel splits the layers of a small model over ranks, captures a pass through them in a graph, and replays that
// for several inputs. In each layer a rank writes its partial product into a user buffer, and one kernel sums those, adds
// the residual and normalises. Every rank checks the results against the model computed whole.
//
// The same program runs under any of these:
//
//	gpumem run -n 2 -- tensorparallel
//	torchrun --no-python --nproc-per-node=2 tensorparallel
//	mpirun -n 2 tensorparallel
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/userbuf"
)

const tokens, width, depth, replays, epsilon = 8, 64, 4, 5, 1e-6

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	err := run(ctx)
	cancel()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	g, err := group.Join(ctx)
	if err != nil {
		return err
	}
	if err = work(ctx, g); err != nil {
		g.Fail(err) // No other rank goes on waiting for this one.
	}
	return errors.Join(err, g.Close())
}

func work(ctx context.Context, g *group.Group) error {
	dev, err := g.OpenDevice()
	if err != nil {
		return err
	}
	defer dev.Close() // After an error it releases the pool too, without waiting for the other ranks.
	s, err := dev.NewStream()
	if err != nil {
		return err
	}
	// A pool cannot grow during a capture, so it starts with the slots that a pass needs.
	pool, err := userbuf.New(ctx, g, dev, userbuf.Config{BufferSize: tokens * width * 2, MinSlots: 2})
	if err != nil {
		return err
	}
	kernel, err := loadKernel(dev)
	if err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(1, 2)) // the same on every rank
	model, layers := newModel(random, kernel != nil), make([]layer, depth)
	for i := range layers {
		if layers[i], err = newLayer(ctx, s, kernel, model[i], g.Rank(), g.Size()); err != nil {
			return err
		}
	}
	input, err := s.NewTensor(dtype.Float16, tokens, width)
	if err != nil {
		return err
	}

	var output gpumem.Tensor
	graph, err := s.Capture(func() (err error) {
		output, err = forward(ctx, s, pool, layers, input)
		return err
	})
	if err != nil {
		return err
	}
	for replay := range replays {
		values, got := randomValues(random, tokens*width, -1, 1), make([]dtype.F16, tokens*width)
		if err := errors.Join(gpumem.Upload(ctx, s, input, values), graph.Launch(s), gpumem.Download(ctx, s, got, output)); err != nil {
			return err
		}
		if err := compare(got, reference(model, values)); err != nil {
			return fmt.Errorf("%v, replay %d: %w", g, replay, err)
		}
	}

	where := dev.Info().Name
	if kernel == nil {
		where += ", where copies stand in for the kernel"
	}
	fmt.Printf("%v: %d replays of %d layers are right on %s (%s)\n", g, replays, depth, where, pool.Stats().Path)
	for _, l := range layers {
		err = errors.Join(err, l.free())
	}
	return errors.Join(err, graph.Close(), input.Free(), output.Free(), pool.Close(ctx))
}

// forward queues a pass, and waits for nothing. The input becomes the residual, and the result is a user buffer.
func forward(ctx context.Context, s *gpumem.Stream, pool *userbuf.Pool, layers []layer, input gpumem.Tensor) (gpumem.Tensor, error) {
	partial, err := pool.AcquireTensor(ctx, s, dtype.Float16, tokens, width)
	if err != nil {
		return gpumem.Tensor{}, err
	}
	defer partial.Free()
	output, err := pool.AcquireTensor(ctx, s, dtype.Float16, tokens, width)
	if err != nil {
		return gpumem.Tensor{}, err
	}
	x := input
	for _, l := range layers {
		norm := multicast.Norm{Weight: l.gains, Residual: input, Epsilon: epsilon}
		if err := errors.Join(l.multiply(s, partial, x), pool.AllReduceNorm(ctx, s, output, partial, norm)); err != nil {
			return gpumem.Tensor{}, err
		}
		x = output
	}
	return output, nil
}
