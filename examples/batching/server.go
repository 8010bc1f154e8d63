package main

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

const (
	width    = 1024 // values in a request
	maxBatch = 32
	// inFlight lets one batch upload while a second computes and a third downloads.
	inFlight = 3
)

// request is a client's pinned memory, which the GPU reads and writes where it lies.
type request struct {
	in, out gpumem.Tensor
	done    chan error
}

type server struct {
	model   model
	streams chan *gpumem.Stream // those with no batch; each batch has one to itself, so batches overlap
	batches int
}

func newServer(dev *gpumem.Device) (*server, error) {
	model, err := loadModel(dev)
	if err != nil {
		return nil, err
	}
	srv := &server{model: model, streams: make(chan *gpumem.Stream, inFlight)}
	for range inFlight {
		s, err := dev.NewStream()
		if err != nil {
			return nil, err
		}
		srv.streams <- s
	}
	return srv, dev.Preload() // Otherwise the first batch pays for loading CopyBatch's kernel.
}

// serve answers requests until the channel is closed. Those that arrive while every stream is busy make the next batch.
func (srv *server) serve(ctx context.Context, requests <-chan request) {
	for first := range requests {
		s := <-srv.streams
		batch := []request{first}
		for len(batch) < maxBatch && len(requests) > 0 {
			batch = append(batch, <-requests)
		}
		srv.batches++
		queued := srv.queue(s, batch)
		go func() {
			err := errors.Join(queued, s.Sync(ctx))
			srv.streams <- s
			for _, r := range batch {
				r.done <- err
			}
		}()
	}
}

// queue gathers the inputs, runs the model and scatters the outputs, and waits for none of it.
func (srv *server) queue(s *gpumem.Stream, batch []request) error {
	x, err := s.NewTensor(dtype.Float32, len(batch), width)
	if err != nil {
		return err
	}
	defer x.Free() // The memory is reused only after the work below.
	y, err := s.NewTensor(dtype.Float32, len(batch), width)
	if err != nil {
		return err
	}
	defer y.Free()

	var gather, scatter []gpumem.Copy
	for i, r := range batch {
		in, inErr := x.At(i)
		out, outErr := y.At(i)
		if err := errors.Join(inErr, outErr); err != nil {
			return err
		}
		gather = append(gather, gpumem.Copy{Dst: in.Buffer(), Src: r.in.Buffer()})
		scatter = append(scatter, gpumem.Copy{Dst: r.out.Buffer(), Src: out.Buffer()})
	}
	if err := s.CopyBatch(gather); err != nil {
		return err
	}
	if err := srv.model(s, y, x); err != nil {
		return err
	}
	return s.CopyBatch(scatter)
}
