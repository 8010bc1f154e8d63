//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/engine"
)

// maxWait outlasts a deep queue of kernels, since an engine's own allocator would wait for them for ever.
const maxWait = time.Minute

var pools = handles[engine.Pool]{noun: "pool"}

var kinds = map[C.int32_t]gpumem.Kind{
	C.GPUMEM_KIND_GPU: gpumem.GPU, C.GPUMEM_KIND_HOST: gpumem.Host, C.GPUMEM_KIND_PINNED: gpumem.Pinned, C.GPUMEM_KIND_MANAGED: gpumem.Managed,
}

func allocatorOf(p *engine.Pool) *gpumem.Allocator { return (*gpumem.Allocator)(p.Allocator()) }

//export gpumem_go_pool_create
func gpumem_go_pool_create(handle C.gpumem_device, in *C.const_pool_config, out *C.gpumem_pool) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		given, err := readConfig(in)
		if err = errors.Join(err, required("pool", out)); err != nil {
			return err
		}
		kind, known := kinds[given.kind]
		if !known {
			return invalid("%d is not a kind of memory", given.kind)
		}
		config := gpumem.AllocatorConfig{Name: C.GoString(given.name), Kind: kind, Limit: limitOf(given.limit), MaxWait: maxWait}
		if kind == gpumem.GPU {
			config.Budget = &d.budget
		}
		a, err := d.public.NewAllocator(config)
		if err == nil {
			*out = pools.add(d.NewPool((*core.Allocator)(a)))
		}
		return err
	})
}

//export gpumem_go_pool_close
func gpumem_go_pool_close(handle C.gpumem_pool) C.gpumem_status {
	return pools.with(handle, func(p *engine.Pool) error {
		defer delayCaptures(p.Device())()
		if err := drain(p.Device(), "close a pool"); err != nil && !errors.Is(err, gpumem.ErrDeviceLost) {
			return err
		}
		if err := p.Close(); err != nil {
			return fmt.Errorf("close %v: %w", p.Allocator(), err)
		}
		pools.remove(p)
		return allocatorOf(p).Close()
	})
}

//export gpumem_go_pool_set_limit
func gpumem_go_pool_set_limit(handle C.gpumem_pool, limit C.size_t) C.gpumem_status {
	return pools.with(handle, func(p *engine.Pool) error { return allocatorOf(p).SetLimit(limitOf(limit)) })
}

func trim(p *engine.Pool, keep int) error {
	_, err := allocatorOf(p).Trim(context.Background(), keep)
	return err
}

//export gpumem_go_pool_trim
func gpumem_go_pool_trim(handle C.gpumem_pool, keep C.size_t) C.gpumem_status {
	return pools.with(handle, func(p *engine.Pool) error {
		defer delayCaptures(p.Device())()
		if err := drain(p.Device(), "trim"); err != nil {
			return err
		}
		return trim(p, sizeOf(keep))
	})
}

//export gpumem_go_pool_sleep
func gpumem_go_pool_sleep(handle C.gpumem_pool, flags C.uint32_t) C.gpumem_status {
	return pools.with(handle, func(p *engine.Pool) error {
		if err := checkFlags(flags, C.GPUMEM_SLEEP_DISCARD|C.GPUMEM_SLEEP_KEEP_COPY); err != nil {
			return err
		}
		defer delayCaptures(p.Device())()
		if err := drain(p.Device(), "sleep"); err != nil {
			return err
		}
		var opts []gpumem.SleepOption
		if flags&C.GPUMEM_SLEEP_DISCARD != 0 {
			opts = append(opts, gpumem.WithDiscard())
		}
		if flags&C.GPUMEM_SLEEP_KEEP_COPY != 0 {
			opts = append(opts, gpumem.WithKeptCopy())
		}
		defer p.Device().SampleReserved()
		return allocatorOf(p).Sleep(context.Background(), opts...)
	})
}

//export gpumem_go_pool_wake
func gpumem_go_pool_wake(handle C.gpumem_pool) C.gpumem_status {
	return pools.with(handle, func(p *engine.Pool) error {
		defer p.Device().SampleReserved()
		return allocatorOf(p).Wake(context.Background())
	})
}

//export gpumem_go_pool_set_unchanged
func gpumem_go_pool_set_unchanged(handle C.gpumem_pool, unchanged C.int32_t) C.gpumem_status {
	return pools.with(handle, func(p *engine.Pool) error { return allocatorOf(p).SetUnchanged(unchanged != 0) })
}

//export gpumem_go_pool_get_stats
func gpumem_go_pool_get_stats(handle C.gpumem_pool, out *C.gpumem_pool_stats) C.gpumem_status {
	return pools.with(handle, func(p *engine.Pool) error {
		from := allocatorOf(p).Stats()
		parts := from.Breakdown
		stats := C.gpumem_pool_stats{
			limit: C.size_t(from.Limit), reserved: C.size_t(from.Reserved), peak_reserved: C.size_t(from.PeakReserved),
			in_use: C.size_t(parts.InUse), graphs: C.size_t(parts.Graphs), pending: C.size_t(parts.Pending),
			rounding: C.size_t(parts.Rounding), idle: C.size_t(parts.Free), failures: C.int64_t(from.Failures),
		}
		if from.Asleep {
			stats.asleep = 1
		}
		if from.Unchanged {
			stats.unchanged = 1
		}
		return writeSized("stats", out, stats)
	})
}
