package cuda

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"unicode"
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

const compileLogSize = 16 << 10

// LoadModule implements driver.Modules.
func (d *Device) LoadModule(image []byte) (driver.Module, error) {
	image = bytes.TrimPrefix(image, []byte("\uFEFF"))
	if err := checkImage(image); err != nil {
		return 0, err
	}
	var pins runtime.Pinner
	defer pins.Unpin()
	log := make([]byte, compileLogSize)
	imageAddr, logAddr := pinBytes(&pins, terminated(image)), pinBytes(&pins, log)
	load := func(c cu.Caller, module *uintptr) cu.Status {
		options := ffi.Put(c.Frame, [...]int32{cu.JIT_ERROR_LOG_BUFFER, cu.JIT_ERROR_LOG_BUFFER_SIZE_BYTES})
		values := ffi.Put(c.Frame, [...]uintptr{logAddr, compileLogSize})
		return c.ModuleLoadDataEx(module, imageAddr, uint32(len(options)), &options[0], &values[0])
	}
	var module uintptr
	err := driver.ApartFromJointLaunches(func() (err error) {
		module, err = fetchFor(d, driver.FeatureKernels, load)
		return err
	})
	if err != nil {
		return 0, d.explainLoad(err, ffi.GoString(log))
	}
	return driver.Module(module), nil
}

func terminated(text []byte) []byte { return append(text[:len(text):len(text)], 0) }

func pinBytes(pins *runtime.Pinner, data []byte) uintptr {
	pins.Pin(&data[0])
	return uintptr(unsafe.Pointer(&data[0]))
}

// checkImage refuses a binary that is cut short. The driver is given no length, and would read past the end.
func checkImage(image []byte) error {
	const elfHeader, fatbinHeader = 64, 16
	le, size := binary.LittleEndian, uint64(len(image))
	fits := func(offset, length uint64) bool { return offset <= size && length <= size-offset }
	table := func(offsetAt, entryAt int) bool {
		return fits(le.Uint64(image[offsetAt:]), uint64(le.Uint16(image[entryAt:]))*uint64(le.Uint16(image[entryAt+2:])))
	}
	var whole bool
	switch {
	case bytes.HasPrefix(image, []byte("\x7fELF")):
		whole = size >= elfHeader && table(32, 54) && table(40, 58)
	case bytes.HasPrefix(image, []byte("\x50\xed\x55\xba")):
		whole = size >= fatbinHeader && fits(uint64(le.Uint16(image[6:])), le.Uint64(image[8:]))
	case bytes.Contains(image, []byte(".version")):
		return nil
	default:
		return errors.New("the image is not PTX, a cubin or a fatbin; pass the contents of a file made by nvcc -ptx, -cubin or -fatbin")
	}
	if !whole {
		return fmt.Errorf("the image is cut short: its header describes more than its %d bytes", size)
	}
	return nil
}

func (d *Device) explainLoad(err error, log string) error {
	switch cu.ResultOf(err) {
	case cu.ERROR_UNSUPPORTED_PTX_VERSION:
		err = fmt.Errorf("%w; compile with CUDA %s or older, or install a newer driver", err, d.info.Driver)
	case cu.ERROR_NO_BINARY_FOR_GPU:
		err = fmt.Errorf("%w; compile for the architecture of the %s, or to PTX", err, d.info.Model)
	default:
	}
	// The log quotes the image, which must not drive a terminal.
	log = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, strings.TrimSpace(log))
	if log == "" {
		return err
	}
	return fmt.Errorf("%w; the driver's log:\n%s", err, log)
}

// UnloadModule implements driver.Modules.
func (d *Device) UnloadModule(m driver.Module) error {
	return d.releaseWaiting(func(c cu.Caller) cu.Status { return c.ModuleUnload(uintptr(m)) })
}

// FindFunction implements driver.Modules.
func (d *Device) FindFunction(m driver.Module, name string) (driver.FunctionInfo, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	nameAddr := pinBytes(&pins, terminated([]byte(name)))
	var info driver.FunctionInfo
	err := d.manageWaiting(func(c cu.Caller) cu.Status {
		function, threads := ffi.New[uintptr](c.Frame), ffi.New[int32](c.Frame)
		status := c.ModuleGetFunctionAt(function, uintptr(m), nameAddr)
		if status.OK() {
			status = c.FuncGetAttribute(threads, cu.FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, *function)
		}
		if !status.OK() {
			return status
		}
		info.Function, info.MaxThreads = driver.Function(*function), int(*threads)
		return readParams(c, &info)
	})
	if cu.ResultOf(err) == cu.ERROR_NOT_FOUND {
		err = fmt.Errorf(`the module has no kernel of that name (%w); declare it extern "C", or give its mangled name`, err)
	}
	return info, err
}

func readParams(c cu.Caller, info *driver.FunctionInfo) cu.Status {
	offset, size := ffi.New[int](c.Frame), ffi.New[int](c.Frame)
	for {
		switch status := c.FuncGetParamInfo(uintptr(info.Function), len(info.Params), offset, size); status.Result {
		case cu.SUCCESS:
			info.Params = append(info.Params, *size)
		case cu.ERROR_INVALID_VALUE: // No call gives the count.
			info.ParamsKnown = true
			return cu.Status{}
		case cu.Missing, cu.ERROR_NOT_SUPPORTED, cu.ERROR_CALL_REQUIRES_NEWER_DRIVER:
			return cu.Status{}
		default:
			return status
		}
	}
}
