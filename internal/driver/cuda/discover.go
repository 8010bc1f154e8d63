package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

const systemLibrary = "libcuda.so.1"

// Devices describes the machine's GPUs without creating a context on any. If there is none, or no driver, the
// error wraps driver.ErrNoGPU.
func Devices() ([]driver.Info, error) { return devices(systemLibrary) }

func devices(library string) ([]driver.Info, error) {
	api, count, err := load(library)
	if err != nil {
		return nil, err
	}
	infos := make([]driver.Info, count)
	for ordinal := range infos {
		g, err := describe(api, ordinal)
		if err != nil {
			return nil, err
		}
		infos[ordinal] = g.info
	}
	return infos, nil
}

// load starts the driver and counts its GPUs, of which there is at least one.
func load(library string) (*cu.API, int, error) {
	library = cmp.Or(library, systemLibrary)
	api, err := cu.Load(library)
	if err != nil {
		return nil, 0, explainStart(library, err)
	}
	c := api.Caller()
	defer c.Release()
	count := ffi.New[int32](c.Frame)
	status := c.DeviceGetCount(count)
	if status.OK() && *count == 0 {
		status.Result = cu.ERROR_NO_DEVICE
	}
	if !status.OK() {
		return nil, 0, explainStart(library, status.Err())
	}
	return api, int(*count), nil
}

// explainStart says what is wrong with the driver and how to put it right.
func explainStart(library string, err error) error {
	_, tooOld := errors.AsType[*cu.TooOldError](err)
	switch result := cu.ResultOf(err); {
	case errors.Is(err, ffi.ErrNotFound):
		return fmt.Errorf("%w: the NVIDIA driver is not installed (%w); install it, or start the container with --gpus all",
			driver.ErrNoGPU, err)
	case result == cu.SUCCESS && errors.Is(err, errors.ErrUnsupported):
		return fmt.Errorf("%w: CUDA needs Linux (%w); use the host device", driver.ErrNoGPU, err)
	case result == cu.ERROR_STUB_LIBRARY:
		return fmt.Errorf("%w: %s is the CUDA toolkit's stub, not a driver (%w); install the NVIDIA driver and take "+
			"the stubs folder off LD_LIBRARY_PATH", driver.ErrNoGPU, library, err)
	case result == cu.ERROR_NO_DEVICE:
		return fmt.Errorf("%w: the NVIDIA driver sees no device (%w); check nvidia-smi and CUDA_VISIBLE_DEVICES",
			driver.ErrNoGPU, err)
	case tooOld, result == cu.ERROR_CALL_REQUIRES_NEWER_DRIVER:
		return fmt.Errorf("the NVIDIA driver is too old: %w; install release 525 or newer", err)
	case result == cu.ERROR_SYSTEM_DRIVER_MISMATCH, result == cu.ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
		return fmt.Errorf("%s does not match the NVIDIA kernel module (%w); reboot if the driver was just upgraded, "+
			"or take a cuda-compat folder off LD_LIBRARY_PATH", library, err)
	case result == cu.ERROR_SYSTEM_NOT_READY:
		return fmt.Errorf("the GPU system is not ready (%w); start nvidia-fabricmanager at the driver's version, "+
			"or wait for it to finish", err)
	case result == cu.Missing:
		return fmt.Errorf("use %s: %w", library, err)
	}
	return fmt.Errorf("the NVIDIA driver did not start: %w; check the installation with nvidia-smi", err)
}

// gpu is what can be known of a device without a context.
type gpu struct {
	api      *cu.API
	id       int32 // CUdevice
	info     driver.Info
	maxPitch int
	unified  bool
	rdma     bool // whether pages can be made for GPUDirect RDMA
	lacks    map[driver.Feature]error
}

func describe(api *cu.API, ordinal int) (*gpu, error) {
	g := &gpu{api: api, info: driver.Info{Backend: "cuda", Ordinal: ordinal, Driver: api.Version.String(), Traits: driver.Traits{CUDA: true}}}
	c := api.Caller()
	defer c.Release()
	err := g.identify(c)
	if err == nil {
		err = g.findFeatures(c)
	}
	if err != nil {
		return nil, fmt.Errorf("describe %s: %w", g.info.Name(), err)
	}
	return g, nil
}

func (g *gpu) identify(c cu.Caller) error {
	id := ffi.New[int32](c.Frame)
	if err := c.DeviceGet(id, int32(g.info.Ordinal)).Err(); err != nil {
		return err
	}
	g.id = *id
	model, uuid, memory := ffi.New[[256]byte](c.Frame), ffi.New[cu.Uuid](c.Frame), ffi.New[int](c.Frame)
	err := cmp.Or(
		c.DeviceGetName(&model[0], int32(len(model)), g.id).Err(),
		c.DeviceGetUuid(uuid, g.id).Err(),
		c.DeviceTotalMem(memory, g.id).Err(),
	)
	b := uuid.Bytes[:]
	g.info.UUID = fmt.Sprintf("GPU-%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
	g.info.Model, g.info.Memory, g.info.Bus = ffi.GoString(model[:]), *memory, g.bus(c)
	g.info.NUMANode = numaNode(g.info.Bus)
	return err
}

func (g *gpu) bus(c cu.Caller) string {
	bus := ffi.New[[32]byte](c.Frame)
	if !c.DeviceGetPCIBusId(&bus[0], int32(len(bus)), g.id).OK() {
		return ""
	}
	return strings.ToLower(ffi.GoString(bus[:]))
}

func numaNode(bus string) int {
	text, _ := os.ReadFile(filepath.Join("/sys/bus/pci/devices", bus, "numa_node"))
	node, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return -1
	}
	return node
}
