package nccl

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ranks/libnccl"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Option is a setting of [New] or [NewResource].
type Option func(*settings)

type settings struct {
	library string
	checked bool
}

// WithLibrary gives the path of libnccl.so.2. The default is $GPUMEM_NCCL, else wherever the loader finds it.
func WithLibrary(path string) Option { return func(s *settings) { s.library = path } }

// WithChecks has the ranks compare their arguments before each collective, so that a wrong one is an error on all
// of them rather than a hang or wrong data. It costs a barrier of the group. Sends and receives are not compared.
func WithChecks() Option { return func(s *settings) { s.checked = true } }

func (s settings) load(dev *gpumem.Device) (*libnccl.Library, error) {
	if err := (*core.Device)(dev).Call(func(drv driver.Device) error { return drv.Latch().Err() }); err != nil {
		return nil, err
	}
	if info := (*core.Device)(dev).Info(); !info.CUDA {
		return nil, fmt.Errorf("%w: NCCL needs a GPU, and this is the %s device; package multicast works on both", errors.ErrUnsupported, info.Name())
	}
	return libnccl.Load(cmp.Or(s.library, strings.TrimSpace(os.Getenv("GPUMEM_NCCL")), "libnccl.so.2"))
}

func wrap(operation string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("gpumem: NCCL %s: %w", operation, err)
}

// NewResource is ncclMemAlloc, as the Resource of an allocator of GPU memory. Windows need such memory. It comes in
// multiples of 2 MiB on present devices.
func NewResource(dev *gpumem.Device, opts ...Option) (gpumem.Resource, error) {
	lib, err := callargs.Apply(settings{}, opts).load(dev)
	if err != nil {
		return nil, wrap("load", err)
	}
	return resource{lib}, nil
}

type resource struct{ lib *libnccl.Library }

func (r resource) Alloc(request gpumem.Request) (gpumem.Region, error) {
	if request.Kind != gpumem.GPU || !(*core.Device)(request.Device).Info().CUDA {
		return gpumem.Region{}, fmt.Errorf("ncclMemAlloc gives a GPU's own memory, not %v memory of %s", request.Kind, request.Device.Info().Name)
	}
	addr, err := r.lib.MemAlloc(request.Size)
	if err != nil {
		// NCCL has one code for all of CUDA's errors.
		const page = 2 << 20
		if free, freeErr := request.Device.Available(); freeErr == nil && free-page < request.Size {
			err = fmt.Errorf("%w: %w", gpumem.ErrOutOfMemory, err)
		}
	}
	return gpumem.Region{Ptr: addr, Size: request.Size}, err
}

func (r resource) Free(region gpumem.Region) error { return r.lib.MemFree(region.Ptr) }
