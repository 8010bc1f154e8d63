package main

import (
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/gpumem/gpumem"
)

//go:embed model.ptx
var modelPTX []byte

// model queues y = 2x + 1.
type model func(s *gpumem.Stream, y, x gpumem.Tensor) error

func loadModel(dev *gpumem.Device) (model, error) {
	if errors.Is(dev.Require(gpumem.FeatureKernels), errors.ErrUnsupported) {
		fmt.Println("The host device is no GPU: a Go function stands in for the kernel.")
		return modelOnHost, nil
	}
	module, err := dev.LoadModule(modelPTX) // It closes with the device.
	if err != nil {
		return nil, err
	}
	kernel, err := module.Kernel("model")
	if err != nil {
		return nil, err
	}
	return func(s *gpumem.Stream, y, x gpumem.Tensor) error {
		const threads = 256
		cfg := gpumem.LaunchConfig{Grid: gpumem.Dim3{X: (x.Len() + threads - 1) / threads}, Block: gpumem.Dim3{X: threads}}
		return s.Launch(kernel, cfg, y, x, uint32(x.Len()))
	}, nil
}

func modelOnHost(s *gpumem.Stream, y, x gpumem.Tensor) error {
	return s.Run(func(data [][]byte) error {
		for i := 0; i < len(data[0]); i += 4 {
			value := math.Float32frombits(binary.LittleEndian.Uint32(data[1][i:]))
			binary.LittleEndian.PutUint32(data[0][i:], math.Float32bits(2*value+1))
		}
		return nil
	}, y.Buffer(), x.Buffer())
}
