package main

import (
	"context"
	_ "embed"
	"encoding/binary"
	"errors"
	"math"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

//go:embed partial.ptx
var partialPTX []byte

// layer is one rank's share of y = xW: some rows of W, which meet the same columns of x.
type layer struct {
	weights gpumem.Tensor
	first   int
	kernel  *gpumem.Kernel // nil on the host device
}

func newLayer(ctx context.Context, s *gpumem.Stream, weights []float32, rank, ranks int) (l layer, err error) {
	if dev := s.Device(); !errors.Is(dev.Require(gpumem.FeatureKernels), errors.ErrUnsupported) {
		module, err := dev.LoadModule(partialPTX) // It closes with the device.
		if err != nil {
			return l, err
		}
		if l.kernel, err = module.Kernel("partial"); err != nil {
			return l, err
		}
	}
	first, end := rank*width/ranks, (rank+1)*width/ranks
	l.first = first
	if l.weights, err = s.NewTensor(dtype.Float32, end-first, width); err != nil {
		return l, err
	}
	return l, gpumem.Upload(ctx, s, l.weights, weights[first*width:end*width])
}

// partial queues setting y to this rank's term of the product.
func (l layer) partial(s *gpumem.Stream, y, x gpumem.Tensor) error {
	if l.kernel != nil {
		cfg := gpumem.LaunchConfig{Grid: gpumem.Dim3{X: tokens}, Block: gpumem.Dim3{X: width}}
		return s.Launch(l.kernel, cfg, y, x, l.weights, uint32(l.first), uint32(l.weights.Dim(0)))
	}
	return s.Run(func(data [][]byte) error {
		at := func(buffer, row, col int) float32 {
			return math.Float32frombits(binary.LittleEndian.Uint32(data[buffer][4*(row*width+col):]))
		}
		for i := range tokens * width {
			var sum float32
			for k := range l.weights.Dim(0) {
				sum += at(1, i/width, l.first+k) * at(2, k, i%width)
			}
			binary.LittleEndian.PutUint32(data[0][4*i:], math.Float32bits(sum))
		}
		return nil
	}, y.Buffer(), x.Buffer(), l.weights.Buffer())
}
