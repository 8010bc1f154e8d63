package dlpack

import (
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
)

// DeviceType is a DLDeviceType.
type DeviceType int32

// The device types that gpumem exchanges. More may be added.
const (
	CPU         DeviceType = 1
	CUDA        DeviceType = 2
	CUDAHost    DeviceType = 3
	CUDAManaged DeviceType = 13
)

// String is "cpu", "cuda", "cuda_host" or "cuda_managed".
func (t DeviceType) String() string {
	switch t {
	case CPU:
		return "cpu"
	case CUDA:
		return "cuda"
	case CUDAHost:
		return "cuda_host"
	case CUDAManaged:
		return "cuda_managed"
	}
	return fmt.Sprintf("device type %d", int32(t))
}

// DeviceOf is where an export of t says that it lives, and so the result of Python's __dlpack_device__. On the host
// device that is always the CPU.
func DeviceOf(t gpumem.Tensor) (deviceType DeviceType, id int) {
	dev := t.Buffer().Device()
	deviceType = labels(dev, t.Buffer().Kind())[0]
	return deviceType, deviceID(dev, deviceType)
}

func isCUDA(dev *gpumem.Device) bool { return (*core.Device)(dev).Info().CUDA }

// labels lists the device types that are true of a kind of memory, the most exact first.
func labels(dev *gpumem.Device, kind gpumem.Kind) []DeviceType {
	switch {
	case !isCUDA(dev) || kind == gpumem.Host:
		return []DeviceType{CPU}
	case kind == gpumem.Pinned:
		return []DeviceType{CUDAHost, CPU}
	case kind == gpumem.Managed:
		return []DeviceType{CUDAManaged, CUDA, CPU}
	}
	return []DeviceType{CUDA}
}

// deviceID is 0 for every type but CUDA, as the standard asks.
func deviceID(dev *gpumem.Device, t DeviceType) int {
	if t != CUDA {
		return 0
	}
	return (*core.Device)(dev).Info().Ordinal
}

// claimedKind is the kind that a producer's label stands for, if dev can use such memory.
func claimedKind(dev *gpumem.Device, label cDevice) (gpumem.Kind, error) {
	t, name := DeviceType(label.kind), dev.Info().Name
	kind, known := map[DeviceType]gpumem.Kind{
		CPU: gpumem.Host, CUDA: gpumem.GPU, CUDAHost: gpumem.Pinned, CUDAManaged: gpumem.Managed,
	}[t]
	switch {
	case !known:
		return 0, fmt.Errorf("the tensor is on another device: %v, not %s; copy it to the CPU first", t, name)
	case t == CUDAHost && !isCUDA(dev):
		return gpumem.Host, nil
	case t != CPU && !isCUDA(dev), t == CUDA && int(label.id) != deviceID(dev, t):
		return 0, fmt.Errorf("the tensor is on another device: %v:%d, not %s; import it on a stream of that device",
			t, label.id, name)
	}
	return kind, nil
}
