package cuda

import (
	"cmp"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// requirement is what a feature needs of the GPU and of the driver.
type requirement struct {
	attributes []int32 // none may be zero
	funcs      []cu.Func
	fix        string
}

var requirements = map[driver.Feature]requirement{
	driver.FeatureVirtualMemory: {
		attributes: []int32{cu.DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED},
		funcs: []cu.Func{
			cu.FnMemGetAllocationGranularity, cu.FnMemAddressReserve, cu.FnMemAddressFree, cu.FnMemCreate,
			cu.FnMemRelease, cu.FnMemMap, cu.FnMemSetAccess, cu.FnMemUnmap,
		},
		fix: "on a virtual GPU, enable unified memory in its profile",
	},
	driver.FeatureDriverPool: {
		attributes: []int32{cu.DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED},
		funcs: []cu.Func{
			cu.FnMemPoolCreate, cu.FnMemPoolDestroy, cu.FnMemPoolSetAttribute, cu.FnMemPoolGetAttribute,
			cu.FnMemPoolTrimTo, cu.FnMemAllocFromPoolAsync, cu.FnMemFreeAsync,
		},
		fix: "use the Pool strategy",
	},
	driver.FeatureKernels: {
		funcs: []cu.Func{
			cu.FnModuleLoadDataEx, cu.FnModuleUnload, cu.FnModuleGetFunction, cu.FnFuncGetAttribute, cu.FnFuncSetAttribute,
			cu.FnLaunchKernel,
		},
	},
	driver.FeatureSharing: {
		attributes: []int32{cu.DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED},
		funcs:      []cu.Func{cu.FnMemExportToShareableHandle, cu.FnMemImportFromShareableHandle},
		fix:        "share direct allocations by legacy IPC instead",
	},
	driver.FeatureLegacyIPC: {
		attributes: []int32{cu.DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED}, // Despite its name, it stands for memory too.
		funcs:      []cu.Func{cu.FnIpcGetMemHandle, cu.FnIpcOpenMemHandle, cu.FnIpcCloseMemHandle, cu.FnMemGetAddressRange},
		fix:        "publish memory from a Shareable allocator instead",
	},
	driver.FeatureManagedMemory: {
		// Without concurrent access, touching managed memory while any kernel runs kills the process.
		attributes: []int32{cu.DEVICE_ATTRIBUTE_MANAGED_MEMORY, cu.DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS},
		funcs:      []cu.Func{cu.FnMemAllocManaged, cu.FnMemPrefetchAsync, cu.FnMemAdvise},
		fix:        "use pinned memory, or a Pascal or newer GPU on Linux outside WSL",
	},
}

// Supports implements driver.Device.
func (d *Device) Supports(feature driver.Feature) error {
	switch feature {
	case driver.FeatureHugePinning:
		return d.pinned.supportsRegistration()
	case driver.FeatureMulticast:
		return d.supportsMulticast()
	case driver.FeatureFabric:
		return d.supportsFabric()
	}
	if _, known := requirements[feature]; !known {
		return &driver.UnsupportedError{Feature: feature, Reason: "the cuda device has no such feature", Fix: "check its name"}
	}
	return d.lacks[feature]
}

func (g *gpu) findFeatures(c cu.Caller) (err error) {
	attribute := func(name int32) int {
		value := ffi.New[int32](c.Frame)
		err = cmp.Or(err, c.DeviceGetAttribute(value, name, g.id).Err())
		return int(*value)
	}
	g.maxPitch = attribute(cu.DEVICE_ATTRIBUTE_MAX_PITCH)
	g.info.ComputeMajor = attribute(cu.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
	g.info.Multiprocessors = attribute(cu.DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
	g.unified = attribute(cu.DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) != 0
	_, loopsCopies := g.api.Lacks(cu.FnMemcpyBatchAsync)
	g.info.BatchedCopies = !loopsCopies
	g.lacks = map[driver.Feature]error{}
	for feature, needs := range requirements {
		if f, missing := g.api.Lacks(needs.funcs...); missing {
			g.lack(feature, "the NVIDIA driver has no "+f.String(), "install a newer one")
		}
		for _, name := range needs.attributes {
			if attribute(name) == 0 {
				g.lack(feature, "the driver does not offer it on this GPU", needs.fix)
			}
		}
	}
	if g.lacks[driver.FeatureVirtualMemory] == nil {
		g.rdma = attribute(cu.DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0 &&
			attribute(cu.DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0
		g.findPageSize(c)
	}
	if g.info.PageSize == 0 {
		g.lack(driver.FeatureSharing, "it needs virtual memory", requirements[driver.FeatureVirtualMemory].fix)
	}
	return err
}

func (g *gpu) findPageSize(c cu.Caller) {
	size := ffi.New[int](c.Frame)
	if err := c.MemGetAllocationGranularity(size, g.pageProperties(c), cu.MEM_ALLOC_GRANULARITY_MINIMUM).Err(); err != nil {
		g.lack(driver.FeatureVirtualMemory, err.Error(), requirements[driver.FeatureVirtualMemory].fix)
		return
	}
	g.info.PageSize = *size
}

func (g *gpu) lack(feature driver.Feature, reason, fix string) {
	g.lacks[feature] = &driver.UnsupportedError{Feature: feature, Reason: reason, Fix: fix}
}

// Optional implements driver.Device.
func (d *Device) Optional() driver.Extensions {
	return driver.Extensions{
		VirtualMemory: d, Pools: d, ManagedMemory: d, Modules: d, Sharing: d, LegacyIPC: d, Multicast: d, Fabric: d, Peers: d, HostMapping: d,
	}
}
