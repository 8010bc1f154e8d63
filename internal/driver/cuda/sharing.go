package cuda

import (
	"fmt"
	"os"
	"runtime"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// CreateSharedPage implements driver.Sharing.
func (d *Device) CreateSharedPage(size int) (driver.Page, error) {
	if err := d.couldFit(driver.GPU, size); err != nil {
		return 0, err
	}
	page, err := fetchFor(d, driver.FeatureSharing, func(c cu.Caller, page *uint64) cu.Status {
		properties := d.pageProperties(c)
		properties.RequestedHandleTypes = cu.MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
		return c.MemCreate(page, size, properties, 0)
	})
	return driver.Page(page), err
}

// ExportPage implements driver.Sharing.
func (d *Device) ExportPage(page driver.Page, _ bool) (*os.File, error) {
	fd, err := fetchFor(d, driver.FeatureSharing, func(c cu.Caller, fd *int32) cu.Status {
		return c.MemExportToShareableHandle(ffi.Addr(c.Frame, fd), uint64(page), cu.MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)
	})
	if err != nil {
		return nil, err
	}
	closeOnExec(int(fd))
	return os.NewFile(uintptr(fd), "gpumem-page"), nil
}

// ImportPage implements driver.Sharing. A wrong size shows when the page is mapped.
func (d *Device) ImportPage(f *os.File, _ int) (driver.Page, error) {
	defer runtime.KeepAlive(f)
	page, err := fetchFor(d, driver.FeatureSharing, func(c cu.Caller, page *uint64) cu.Status {
		return c.MemImportFromShareableHandle(page, f.Fd(), cu.MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
	})
	return driver.Page(page), explainImport(err)
}

func explainImport(err error) error {
	if cu.ResultOf(err) == cu.ERROR_INVALID_DEVICE {
		return fmt.Errorf("%w; %s", err, driver.HiddenGPUAdvice)
	}
	return err
}

// GrantRead implements driver.Sharing.
func (d *Device) GrantRead(addr uintptr, size int) error {
	return d.manage(func(c cu.Caller) cu.Status {
		access := ffi.Put(c.Frame, cu.MemAccessDesc{Location: d.location(), Flags: cu.MEM_ACCESS_FLAGS_PROT_READ})
		return c.MemSetAccess(addr, size, access, 1)
	})
}

// ExportIPC implements driver.Sharing.
func (d *Device) ExportIPC(addr uintptr) (h driver.IPCHandle, offset int, err error) {
	handle, err := fetchFor(d, driver.FeatureLegacyIPC, func(c cu.Caller, handle *cu.IpcMemHandle) cu.Status {
		base := ffi.New[uintptr](c.Frame)
		if status := c.MemGetAddressRange(base, ffi.New[int](c.Frame), addr); !status.OK() {
			return status
		}
		offset = int(addr - *base)
		return c.IpcGetMemHandle(handle, *base)
	})
	return handle.Reserved, offset, err
}

// OpenIPC implements driver.Sharing.
func (d *Device) OpenIPC(h driver.IPCHandle) (base uintptr, size int, err error) {
	base, err = fetchFor(d, driver.FeatureLegacyIPC, func(c cu.Caller, base *uintptr) cu.Status {
		if status := c.IpcOpenMemHandle(base, cu.IpcMemHandle{Reserved: h}, cu.IPC_MEM_LAZY_ENABLE_PEER_ACCESS); !status.OK() {
			return status
		}
		start, length := ffi.New[uintptr](c.Frame), ffi.New[int](c.Frame)
		status := c.MemGetAddressRange(start, length, *base)
		if !status.OK() {
			d.logCleanup(c.IpcCloseMemHandle(*base))
		}
		size = *length - int(*base-*start)
		return status
	})
	return base, size, explainImport(err)
}

// CloseIPC implements driver.Sharing.
func (d *Device) CloseIPC(base uintptr) error {
	return d.releaseWaiting(func(c cu.Caller) cu.Status { return c.IpcCloseMemHandle(base) })
}
