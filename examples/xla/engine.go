package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"unsafe"

	"github.com/gomlx/go-xla/pkg/pjrt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/safetensors"
)

// newClient starts XLA on the same device as dev.
func newClient(pluginPath string, dev *gpumem.Device) (*pjrt.Client, error) {
	// go-xla would take a relative path for a name to search for.
	pluginPath, err := filepath.Abs(pluginPath)
	if err != nil {
		return nil, err
	}
	// This check warns unless NVIDIA's libraries are where go-xla's own installer puts them.
	if err := os.Setenv("GOPJRT_CUDA_CHECKS", "no"); err != nil {
		return nil, err
	}
	plugin, err := pjrt.GetPlugin(pluginPath)
	if err != nil {
		return nil, err
	}
	var options pjrt.NamedValuesMap
	number, onGPU := strings.CutPrefix(dev.Info().Name, "cuda:")
	if onGPU {
		ordinal, err := strconv.ParseInt(number, 10, 64)
		if err != nil {
			return nil, err
		}
		// By default XLA takes three quarters of every GPU's memory at once.
		options = pjrt.NamedValuesMap{"preallocate": false, "visible_devices": []int64{ordinal}}
	}
	client, err := plugin.NewClient(options)
	if err != nil {
		return nil, fmt.Errorf("start %v: %w", plugin, err)
	}
	if onCPU := client.Platform() == "cpu"; onCPU == onGPU {
		err := fmt.Errorf("the plug-in is for %s, so it cannot read memory on %s", client.Platform(), dev.Info().Name)
		return nil, errors.Join(err, client.Destroy())
	}
	return client, nil
}

// execute runs the program on the tensors where they lie, and returns its result.
func execute(ctx context.Context, s *gpumem.Stream, client *pjrt.Client, p program, tensors safetensors.Tensors) (result []float32, err error) {
	executable, err := client.Compile().WithStableHLO(p.stableHLO).Done()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, executable.Destroy()) }()

	views := make([]*pjrt.Buffer, len(p.inputs))
	for i, name := range p.inputs {
		var drop func() error
		if views[i], drop, err = view(s, client, tensors[name]); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		defer func() { err = errors.Join(err, drop()) }()
	}
	// XLA works on streams of its own, which do not wait for ours.
	if err := s.Sync(ctx); err != nil {
		return nil, err
	}
	// Done waits for the device, so the views may then be dropped. XLA could overwrite a donated input.
	outputs, err := executable.Execute(views...).DonateNone().Done()
	if err != nil {
		return nil, err
	}
	result, _, err = pjrt.BufferToArray[float32](outputs[0])
	return result, errors.Join(err, outputs[0].Destroy())
}

// view shows a tensor to XLA. Its memory is not freed, moved or put to sleep until drop is called.
func view(s *gpumem.Stream, client *pjrt.Client, t gpumem.Tensor) (buffer *pjrt.Buffer, drop func() error, err error) {
	release, err := t.Buffer().Hold()
	if err != nil {
		return nil, nil, err
	}
	address, err := t.Ptr(s)
	if err == nil {
		pointer := unsafe.Pointer(address) //nolint:govet // The address is not in Go's heap.
		buffer, err = client.CreateViewOfDeviceBuffer(pointer, xlaTypes[t.DType()], t.Shape())
	}
	if err != nil {
		release()
		return nil, nil, err
	}
	return buffer, func() error {
		defer release()
		return buffer.Destroy()
	}, nil
}
