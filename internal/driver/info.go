package driver

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/format/display"
)

// Info describes a device. It can be read without opening the device.
type Info struct {
	Backend  string // "cuda" or "host"
	Ordinal  int
	Model    string // such as "NVIDIA H100 80GB HBM3"; the host device's says that it is no GPU
	UUID     string // as nvidia-smi spells it; "host" for the host device
	Bus      string // the PCI address, which the MIG slices of one GPU share; empty when unknown
	Memory   int    // bytes in all
	PageSize int    // granularity of virtual memory; 0 without it
	Driver   string // the newest CUDA version that the driver supports, such as "13.0"; empty on the host
	NUMANode int    // the nearest node of CPUs and memory; -1 when unknown

	ComputeMajor    int // the compute capability before its point; 0 on the host
	Multiprocessors int // 0 on the host

	Traits
}

// Traits is how a device behaves, where code above the driver must know.
type Traits struct {
	// CUDA says that addresses, streams and events are the CUDA driver's own. Other CUDA libraries take them, and so
	// do the other devices that have this trait.
	CUDA bool
	// CPUStreams says that goroutines do the streams' work. Kernels run as their twins in Go, and no two streams
	// share a hardware queue.
	CPUStreams bool
	// CPUAccess says that the CPU can touch memory of the GPU kind.
	CPUAccess bool
	// ZeroedPages says that a new page reads as zeros, and takes no memory until it is written.
	ZeroedPages bool
	// BatchedCopies says that CopyBatch is more than a loop of copies, outside a capture and on an explicit stream.
	BatchedCopies bool
}

// Name is what opens the device: "cuda:0" or "host".
func (i Info) Name() string {
	if !i.CUDA {
		return i.Backend
	}
	return fmt.Sprintf("%s:%d", i.Backend, i.Ordinal)
}

// Kind is where memory lives.
type Kind uint8

// The kinds of memory.
const (
	GPU Kind = iota
	Host
	Pinned
	Managed

	KindCount = 4
)

func (k Kind) String() string {
	return display.Enum("Kind", k, "gpu", "host", "pinned", "managed")
}

// Advice is a hint about managed memory.
type Advice uint8

// The hints.
const (
	AdviseNone       Advice = iota // clears all the others
	AdviseReadMostly               // keep a copy at each reader
	AdvisePreferGPU
	AdvisePreferHost
	AdviseAccessedByGPU // keep it mapped for the GPU wherever it lives
	AdviseAccessedByHost

	AdviceCount = 6
)

// Feature names something that a device may lack.
type Feature string

// The features that drivers answer for.
const (
	FeatureVirtualMemory Feature = "virtual-memory"
	FeatureDriverPool    Feature = "driver-pool"
	FeatureManagedMemory Feature = "managed-memory"
	// FeatureHugePinning is pinning by registering huge pages. Without it, pinned memory comes from the driver's
	// slower allocator.
	FeatureHugePinning Feature = "huge-page-pinning"
)

// Features lists the features that the root package names.
func Features() []Feature {
	return []Feature{
		FeatureVirtualMemory, FeatureDriverPool, FeatureManagedMemory, FeatureHugePinning, FeatureKernels,
		FeatureSharing, FeatureLegacyIPC, FeatureMulticast, FeatureFabric,
	}
}
