package main

import (
	"context"
	_ "embed"
	"errors"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

//go:embed partial.ptx
var partialPTX []byte

// loadKernel returns nil on the host device, which runs no kernels of ours.
func loadKernel(dev *gpumem.Device) (*gpumem.Kernel, error) {
	if errors.Is(dev.Require(gpumem.FeatureKernels), errors.ErrUnsupported) {
		return nil, nil
	}
	module, err := dev.LoadModule(partialPTX) // It closes with the device.
	if err != nil {
		return nil, err
	}
	return module.Kernel("partial")
}

// layer is one rank's share of y = xW: some rows of W, which meet the same columns of x.
type layer struct {
	rows, gains gpumem.Tensor
	first       int
	kernel      *gpumem.Kernel
	moves       []int
}

func newLayer(ctx context.Context, s *gpumem.Stream, kernel *gpumem.Kernel, w weights, rank, ranks int) (l layer, err error) {
	first, end := rank*width/ranks, (rank+1)*width/ranks
	l = layer{first: first, kernel: kernel, moves: w.moves}
	if l.rows, err = s.NewTensor(dtype.Float16, end-first, width); err != nil {
		return l, err
	}
	if l.gains, err = s.NewTensor(dtype.Float16, width); err != nil {
		return l, err
	}
	return l, errors.Join(gpumem.Upload(ctx, s, l.rows, w.matrix[first*width:end*width]), gpumem.Upload(ctx, s, l.gains, w.gains))
}

// multiply queues setting y to this rank's term of the product.
func (l layer) multiply(s *gpumem.Stream, y, x gpumem.Tensor) error {
	if l.kernel != nil {
		cfg := gpumem.LaunchConfig{Grid: gpumem.Dim3{X: tokens}, Block: gpumem.Dim3{X: width}}
		return s.Launch(l.kernel, cfg, y, x, l.rows, uint32(l.first), uint32(l.rows.Dim(0)))
	}
	err := y.Buffer().Fill(s, 0)
	for k := l.first; k < l.first+l.rows.Dim(0) && err == nil; k++ {
		err = y.CopyBlock(s, x, gpumem.Block{Dim: 1, DstStart: l.moves[k], SrcStart: k, Count: 1})
	}
	return err
}

func (l layer) free() error { return errors.Join(l.rows.Free(), l.gains.Free()) }
