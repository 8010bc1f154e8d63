package cuda

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// RegisterWords implements driver.Signals.
func (d *Device) RegisterWords(addr uintptr, size int) (driver.Words, error) {
	alias, err := fetch(d, func(c cu.Caller, alias *uintptr) cu.Status {
		if status := c.MemHostRegister(addr, size, cu.MEMHOSTREGISTER_PORTABLE|cu.MEMHOSTREGISTER_DEVICEMAP); !status.OK() {
			return status
		}
		status := c.MemHostGetDevicePointer(alias, addr, 0)
		if !status.OK() {
			d.logCleanup(c.MemHostUnregister(addr))
		}
		return status
	})
	if registrationRefused(err) {
		d.log.Info("signalling through the CPU", "device", d.info.Name(), "reason", err)
		return driver.Words{Host: addr, Size: size, Refusal: err}, nil
	}
	return driver.Words{Host: addr, Device: alias, Size: size}, err
}

// registrationRefused reports whether err means that this system forbids registering, rather than a temporary failure.
func registrationRefused(err error) bool {
	result := cu.ResultOf(err)
	return errors.Is(err, errors.ErrUnsupported) || result == cu.ERROR_NOT_PERMITTED ||
		result == cu.ERROR_OPERATING_SYSTEM || result == cu.ERROR_INVALID_VALUE
}

// UnregisterWords implements driver.Signals.
func (d *Device) UnregisterWords(w driver.Words) error {
	if w.Refusal != nil {
		return nil
	}
	return d.releaseWaiting(func(c cu.Caller) cu.Status { return c.MemHostUnregister(w.Host) })
}

// QueueWords implements driver.Signals.
func (d *Device) QueueWords(s driver.Stream, w driver.Words, ops []driver.WordOp) error {
	if w.Refusal != nil {
		kept := slices.Clone(ops)
		return d.Run(s, func() { driver.RunWordOps(w.Host, kept, &d.latch) })
	}
	return d.submit(func(c cu.Caller) (status cu.Status) {
		batch := ffi.New[[driver.MaxWordOps]cu.StreamBatchMemOpParams](c.Frame)
		for rest := ops; len(rest) > 0 && status.OK(); {
			count := min(len(rest), len(batch))
			for i, op := range rest[:count] {
				batch[i] = wordOp(w.Device, op)
			}
			status, rest = c.StreamBatchMemOp(uintptr(s), uint32(count), &batch[0], 0), rest[count:]
		}
		return status
	})
}

func wordOp(base uintptr, op driver.WordOp) (params cu.StreamBatchMemOpParams) {
	params.WaitValue.Operation = cu.STREAM_MEM_OP_WRITE_VALUE_32
	if op.Wait {
		params.WaitValue.Operation, params.WaitValue.Flags = cu.STREAM_MEM_OP_WAIT_VALUE_32, cu.STREAM_WAIT_VALUE_GEQ
	}
	params.WaitValue.Address = base + uintptr(op.Offset)
	params.WaitValue.Value64 = uint64(op.Value)
	return params
}
