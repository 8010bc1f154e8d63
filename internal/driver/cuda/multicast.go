package cuda

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// fabricVersion is the first driver that knows fabric handles.
const fabricVersion = 12030

// hasAttribute reads an attribute that only newer drivers know. The caller has checked the driver's version.
func (d *Device) hasAttribute(attribute int32) bool {
	value, err := fetch(d, func(c cu.Caller, value *int32) cu.Status { return c.DeviceGetAttribute(value, attribute, d.id) })
	return err == nil && value != 0
}

func (d *Device) supportsMulticast() error {
	lack := &driver.UnsupportedError{Feature: driver.FeatureMulticast}
	f, missing := d.api.Lacks(cu.FnMulticastGetGranularity, cu.FnMulticastCreate, cu.FnMulticastAddDevice,
		cu.FnMulticastBindMem, cu.FnMulticastUnbind)
	switch {
	case missing:
		lack.Reason, lack.Fix = "the NVIDIA driver has no "+f.String(), "install a newer one"
	case d.lacks[driver.FeatureVirtualMemory] != nil || !d.hasAttribute(cu.DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED):
		lack.Reason, lack.Fix = "the driver does not offer it on this GPU", "it needs Hopper or newer GPUs joined by an NVSwitch"
	default:
		return nil
	}
	return lack
}

// supportsFabric tries a page, because the attribute is set even where the IMEX service is absent.
func (d *Device) supportsFabric() error {
	lack := &driver.UnsupportedError{
		Feature: driver.FeatureFabric, Reason: "the driver does not offer it on this GPU",
		Fix: "it needs multi-node NVLink, the IMEX service and access to /dev/nvidia-caps-imex-channels",
	}
	if d.api.Version < fabricVersion {
		lack.Reason, lack.Fix = "the NVIDIA driver is older than CUDA 12.3", "install a newer one"
		return lack
	}
	if d.lacks[driver.FeatureVirtualMemory] != nil || !d.hasAttribute(cu.DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) {
		return lack
	}
	page, err := d.CreateFabricPage(d.info.PageSize)
	if err == nil {
		err = d.ReleasePage(page)
	}
	if result := cu.ResultOf(err); result == cu.SUCCESS || result == cu.ERROR_OUT_OF_MEMORY {
		return nil // A full GPU says nothing against the feature.
	}
	lack.Reason = "the GPU offers it, but a trial failed: " + err.Error()
	return lack
}

// CreateFabricPage implements driver.Multicast.
func (d *Device) CreateFabricPage(size int) (driver.Page, error) {
	if err := d.couldFit(driver.GPU, size); err != nil {
		return 0, err
	}
	return d.fetchPage(func(c cu.Caller, page *uint64) cu.Status {
		properties := d.pageProperties(c)
		properties.RequestedHandleTypes = cu.MEM_HANDLE_TYPE_FABRIC
		return c.MemCreate(page, size, properties, 0)
	})
}

func (d *Device) fetchPage(fn func(c cu.Caller, page *uint64) cu.Status) (driver.Page, error) {
	page, err := fetchFor(d, driver.FeatureVirtualMemory, fn)
	return driver.Page(page), err
}

// ExportFabric implements driver.Multicast.
func (d *Device) ExportFabric(page driver.Page) (driver.FabricHandle, error) {
	return fetch(d, func(c cu.Caller, h *driver.FabricHandle) cu.Status {
		return c.MemExportToShareableHandle(ffi.Addr(c.Frame, h), uint64(page), cu.MEM_HANDLE_TYPE_FABRIC, 0)
	})
}

// ImportFabric implements driver.Multicast. Unlike a descriptor, the handle goes by address.
func (d *Device) ImportFabric(h driver.FabricHandle) (driver.Page, error) {
	page, err := d.fetchPage(func(c cu.Caller, page *uint64) cu.Status {
		return c.MemImportFromShareableHandle(page, ffi.Addr(c.Frame, ffi.Put(c.Frame, h)), cu.MEM_HANDLE_TYPE_FABRIC)
	})
	return page, explainImport(err)
}

func teamProperties(c cu.Caller, t driver.Team) *cu.MulticastObjectProp {
	properties := cu.MulticastObjectProp{NumDevices: uint32(t.Devices), Size: t.Size, HandleTypes: cu.MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR}
	if t.Fabric {
		properties.HandleTypes = cu.MEM_HANDLE_TYPE_FABRIC
	}
	return ffi.Put(c.Frame, properties)
}

// MulticastGranularity implements driver.Multicast. The recommended one can be hundreds of MiB, so this is the least.
func (d *Device) MulticastGranularity(t driver.Team) (int, error) {
	return fetch(d, func(c cu.Caller, size *int) cu.Status {
		return c.MulticastGetGranularity(size, teamProperties(c, t), cu.MULTICAST_GRANULARITY_MINIMUM)
	})
}

// CreateMulticast implements driver.Multicast.
func (d *Device) CreateMulticast(t driver.Team) (driver.Page, error) {
	return d.fetchPage(func(c cu.Caller, object *uint64) cu.Status { return c.MulticastCreate(object, teamProperties(c, t)) })
}

// JoinMulticast implements driver.Multicast.
func (d *Device) JoinMulticast(object driver.Page) error {
	return d.manage(func(c cu.Caller) cu.Status { return c.MulticastAddDevice(uint64(object), d.id) })
}

// BindMulticast implements driver.Multicast.
func (d *Device) BindMulticast(object, page driver.Page, size int) error {
	return d.manage(func(c cu.Caller) cu.Status { return c.MulticastBindMem(uint64(object), 0, uint64(page), 0, size, 0) })
}

// UnbindMulticast implements driver.Multicast.
func (d *Device) UnbindMulticast(object driver.Page, size int) error {
	return d.release(func(c cu.Caller) cu.Status { return c.MulticastUnbind(uint64(object), d.id, 0, size) })
}
