//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/engine"
)

var (
	queue      = C.queued_frees()
	completing sync.Mutex
	badFrees   int // under completing
)

// maxBadFrees keeps a program that frees wrongly in a loop from filling its log.
const maxBadFrees = 10

// completeFrees returns once all the frees that were queued before the call are done, on whichever thread.
func completeFrees() {
	added, completed := (*uint64)(&queue.added), (*uint64)(&queue.completed)
	last := atomic.LoadUint64(added)
	if atomic.LoadUint64(completed) >= last {
		return
	}
	completing.Lock()
	next := atomic.LoadUint64(completed)
	defer func() {
		atomic.StoreUint64(completed, next)
		completing.Unlock()
	}()
	for next < last {
		entry := &queue.entries[next%C.QUEUE_LENGTH]
		next++ // first, so that a panic does not repeat
		var on *engine.Device
		if d := devices.find(entry.device); d != nil {
			on = d.Device
		}
		if err := table.FreeOn(uintptr(entry.ptr), on, uintptr(entry.current)); err != nil && badFrees < maxBadFrees {
			badFrees++
			fmt.Fprintln(os.Stderr, "gpumem:", err)
		}
	}
}

//export gpumem_go_complete_frees
func gpumem_go_complete_frees() { call(func() error { return nil }) }
