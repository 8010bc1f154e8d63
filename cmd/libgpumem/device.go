//go:build linux && cgo

package main

// #include <stdlib.h>
// #include "internal.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver/backends"
	"github.com/gpumem/gpumem/internal/engine"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/share"
)

// device is open until the process ends.
type device struct {
	*engine.Device
	public *gpumem.Device
	budget gpumem.Budget // of its GPU pools

	foreign engine.Foreign
	member  atomic.Pointer[share.Member] // nil until it joins a budget

	mu              sync.Mutex
	failures, waits int64 // at the last reset
}

var (
	table   engine.Table
	devices = handles[device]{noun: "device"}

	opening sync.Mutex
	byName  = map[string]*device{} // under opening
)

// settings are the variables that opening a device reads. Go's copy of the environment is that of the process's start.
var settings = []string{"GPUMEM_DEVICE", "GPUMEM_TRACE", "RANK", "OMPI_COMM_WORLD_RANK"}

// getenv is nil for a variable that is not set now.
func getenv(name string) *C.char {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	return C.getenv(cName)
}

func refreshSettings() (err error) {
	for _, name := range settings {
		value := getenv(name)
		switch old, had := os.LookupEnv(name); {
		case value == nil && had:
			err = errors.Join(err, os.Unsetenv(name))
		case value != nil && C.GoString(value) != old:
			err = errors.Join(err, os.Setenv(name, C.GoString(value)))
		}
	}
	return err
}

func openDevice(name string) (*device, error) {
	opening.Lock()
	defer opening.Unlock()
	if err := refreshSettings(); err != nil {
		return nil, err
	}
	if d := byName[name]; d != nil {
		return d, nil
	}
	logger := slog.New(slog.DiscardHandler)
	drv, err := backends.Open(name, backends.Config{Logger: logger})
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", cmp.Or(display.Printable(name), "the default device"), err)
	}
	// Only now is it known which device the name means, and a second Open would start a second recording.
	if d := byName[drv.Info().Name()]; d != nil {
		return d, drv.Close()
	}
	opened, err := ops.NewDevice(drv, logger)
	if err != nil {
		return nil, err
	}
	d := &device{Device: table.NewDevice(opened), public: (*gpumem.Device)(opened)}
	opened.SetEngineBudget((*core.Budget)(&d.budget), completeFrees)
	byName[drv.Info().Name()] = d
	devices.add(d)
	C.watch_exit()
	return d, nil
}

//export gpumem_go_device_open
func gpumem_go_device_open(name *C.const_char, out *C.gpumem_device) C.gpumem_status {
	return call(func() error {
		if err := required("device", out); err != nil {
			return err
		}
		d, err := openDevice(textOf(name))
		*out = devices.of(d)
		return err
	})
}

//export gpumem_go_device_describe
func gpumem_go_device_describe(handle C.gpumem_device, out *C.gpumem_device_info) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		available, err := d.public.Available()
		if err != nil {
			return err
		}
		from := d.Core().Info()
		info := C.gpumem_device_info{ordinal: -1, memory: C.size_t(from.Memory), available: C.size_t(available)}
		if from.CUDA {
			info.ordinal = C.int32_t(from.Ordinal)
		}
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&info.name)), len(info.name)-1), from.Name())
		return writeSized("info", out, info)
	})
}

//export gpumem_go_device_set_limit
func gpumem_go_device_set_limit(handle C.gpumem_device, limit C.size_t) C.gpumem_status {
	return devices.with(handle, func(d *device) error { return d.budget.SetLimit(limitOf(limit)) })
}

// limitOf lets SIZE_MAX stand for no limit to speak of.
func limitOf(limit C.size_t) int { return min(sizeOf(limit), core.MaxSize) }

// delayCaptures keeps a capture from beginning after drain has found none, and blocking the rest of the call.
func delayCaptures(d *engine.Device) (end func()) { return d.Core().Fences().DelayCaptures() }

// drain comes before memory is unmapped, which streams that we have never heard of may be using.
func drain(d *engine.Device, purpose string) error {
	err := d.Drain()
	if errors.Is(err, gpumem.ErrCapturing) {
		return fmt.Errorf("%s: %w: a graph is being captured, and waiting for the device would break that", purpose, gpumem.ErrBusy)
	}
	return err
}

//export gpumem_go_device_trim
func gpumem_go_device_trim(handle C.gpumem_device) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		defer delayCaptures(d.Device)()
		if err := drain(d.Device, "trim"); err != nil {
			return err
		}
		for p := range pools.all {
			if p.Device() != d.Device {
				continue
			}
			if err := trim(p, 0); err != nil && !errors.Is(err, gpumem.ErrClosed) {
				return err
			}
		}
		return nil
	})
}

func counterOf(c engine.Counter) C.gpumem_counter {
	return C.gpumem_counter{current: C.int64_t(c.Current), peak: C.int64_t(c.Peak), added: C.int64_t(c.Added), removed: C.int64_t(c.Removed)}
}

//export gpumem_go_device_get_stats
func gpumem_go_device_get_stats(handle C.gpumem_device, out *C.gpumem_device_stats) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		counts, usage := d.Counts(), d.public.Stats().Kinds[gpumem.GPU]
		d.mu.Lock()
		defer d.mu.Unlock()
		return writeSized("stats", out, C.gpumem_device_stats{
			blocks: counterOf(counts.Blocks), allocated: counterOf(counts.Allocated),
			requested: counterOf(counts.Requested), reserved: counterOf(counts.Reserved),
			limit: C.size_t((*core.Budget)(&d.budget).Meter().OwnLimit()), idle: C.size_t(usage.Breakdown.Free), pending: C.size_t(usage.Breakdown.Pending),
			failures: C.int64_t(max(usage.Failures-d.failures, 0)), waits: C.int64_t(max(usage.Waits-d.waits, 0)),
		})
	})
}

//export gpumem_go_device_reset_stats
func gpumem_go_device_reset_stats(handle C.gpumem_device, flags C.uint32_t) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		if err := checkFlags(flags, C.GPUMEM_RESET_PEAKS|C.GPUMEM_RESET_TOTALS); err != nil {
			return err
		}
		if flags&C.GPUMEM_RESET_PEAKS != 0 {
			d.ResetPeaks()
		}
		if flags&C.GPUMEM_RESET_TOTALS != 0 {
			d.ResetTotals()
			usage := d.public.Stats().Kinds[gpumem.GPU]
			d.mu.Lock()
			defer d.mu.Unlock()
			d.failures, d.waits = usage.Failures, usage.Waits
		}
		return nil
	})
}

//export gpumem_go_stream_adopt
func gpumem_go_stream_adopt(handle C.gpumem_device, stream C.uintptr_t, flags C.uint32_t) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		if err := checkFlags(flags, C.GPUMEM_STREAM_PRIVATE); err != nil {
			return err
		}
		return d.Adopt(uintptr(stream), flags != 0)
	})
}

//export gpumem_go_stream_forget
func gpumem_go_stream_forget(handle C.gpumem_device, stream C.uintptr_t) C.gpumem_status {
	return devices.with(handle, func(d *device) error { return d.Forget(uintptr(stream)) })
}

//export gpumem_go_stream_link
func gpumem_go_stream_link(handle C.gpumem_device, first, second C.uintptr_t) C.gpumem_status {
	return devices.with(handle, func(d *device) error { return d.Link(uintptr(first), uintptr(second)) })
}
