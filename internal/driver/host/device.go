// Package host is the device for machines without a GPU: real host memory and queues that really run
// asynchronously, under the GPU's rules.
//
// A call that breaks a rule is refused. Work that was valid when queued, but whose memory has gone by the time it
// runs, loses the device as an illegal address would.
package host

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

const (
	pageSize = 2 * bytesize.MiB
	// maxSize is more than a process can address, and small enough that sums of sizes cannot overflow.
	maxSize = 1 << 48
)

var errClosed = errors.New("the host device is closed")

// Config holds the settings of a device.
type Config struct {
	// Capacity limits GPU-kind memory; 0 is the machine's memory. It may be far more, since memory is sparse.
	Capacity int
}

// Device implements driver.Device.
type Device struct {
	info  driver.Info
	latch driver.Latch
	lost  chan struct{} // closed once the latch is seen to be set
	// activeOps counts copies and fills in progress. It is raised and waited for under mu, and lowered outside it.
	activeOps sync.WaitGroup

	mu         sync.Mutex // guards what follows, and every stream, event, page, pool and region
	closed     bool
	held       int // bytes counted against the capacity
	lastHandle uintptr

	regions       addressMap
	reservations  addressMap
	words         addressMap
	file          *pageFile // nil without virtual memory
	pages         map[driver.Page]*page
	boundaries    int // see countBoundaries
	maxBoundaries int
	pools         map[driver.Pool]*pool

	defaultStream stream
	streams       map[driver.Stream]*stream
	spareStreams  []driver.Stream
	lastStreamID  uint64
	adopted       map[driver.Stream]int
	events        map[driver.Event]*event
	graphs        map[driver.Graph]*graph
	busy          map[*stream]struct{} // those that have a goroutine
	drained       chan struct{}        // made by Close, and closed when none is busy
	waiters       int
	latchPoll     *time.Timer // runs while there are waiters
}

var _ driver.Device = (*Device)(nil)

// Describe reports what Open gives with the zero Config.
func Describe() driver.Info {
	info := driver.Info{
		Backend: "host", Model: "host memory (not a GPU)", UUID: "host", Memory: hostmem.Total(), NUMANode: -1,
		Traits: driver.Traits{CPUStreams: true, CPUAccess: true, ZeroedPages: true},
	}
	if hasVirtualMemory {
		info.PageSize = pageSize
	}
	return info
}

// Open makes a device that shares nothing with any other.
func Open(cfg Config) (*Device, error) {
	if cfg.Capacity < 0 {
		return nil, fmt.Errorf("open host: the capacity %d is negative; give a size in bytes, or 0 for the machine's memory", cfg.Capacity)
	}
	d := &Device{
		info:       Describe(),
		lost:       make(chan struct{}),
		lastHandle: perThreadStream,
		pages:      map[driver.Page]*page{},
		pools:      map[driver.Pool]*pool{},
		streams:    map[driver.Stream]*stream{},
		busy:       map[*stream]struct{}{},
		adopted:    map[driver.Stream]int{},
		events:     map[driver.Event]*event{},
		graphs:     map[driver.Graph]*graph{},
	}
	if cfg.Capacity > 0 {
		d.info.Memory = cfg.Capacity
	}
	if d.info.Memory == 0 {
		return nil, errors.New("open host: the system does not say how much memory it has; give a capacity")
	}
	if !hasVirtualMemory {
		d.info.PageSize = 0
		return d, nil
	}
	file, err := openPageFile()
	if err != nil {
		return nil, fmt.Errorf("open host: %w", err)
	}
	// The Go runtime dies when it cannot map memory, so leave it a share.
	d.file, d.maxBoundaries = file, mappingLimit()/8*7
	return d, nil
}

// Info describes the device, with its capacity as its memory.
func (d *Device) Info() driver.Info { return d.info }

// Optional gives the extensions that host memory can imitate.
func (d *Device) Optional() driver.Extensions {
	return driver.Extensions{VirtualMemory: d, Pools: d, ManagedMemory: d, Sharing: d}
}

// Latch holds the first fatal error.
func (d *Device) Latch() *driver.Latch { return &d.latch }

// Supports returns nil, or why the feature is missing.
func (d *Device) Supports(f driver.Feature) error {
	missing := &driver.UnsupportedError{Feature: f, Reason: "the host device is not a GPU", Fix: "open a CUDA device"}
	switch f {
	case driver.FeatureDriverPool, driver.FeatureManagedMemory:
		return nil
	case driver.FeatureVirtualMemory, driver.FeatureSharing:
		if d.file != nil {
			return nil
		}
		missing.Reason, missing.Fix = "the host device builds it from memfd_create, which only Linux has", "run on Linux"
	case driver.FeatureHugePinning:
		missing.Reason = "the host device has no GPU to pin memory for"
	}
	return missing
}

// Do runs fn on one thread. Like a GPU's, it refuses once the device is lost.
func (d *Device) Do(fn func() error) error {
	if err := d.latch.Err(); err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return fn()
}

// usable says why nothing new may start.
func (d *Device) usable() error {
	if d.closed {
		return errClosed
	}
	return d.latch.Err()
}

func (d *Device) newHandle() uintptr {
	d.lastHandle++
	return d.lastHandle
}

func lookup[H ~uintptr | ~uint64, T any](table map[H]*T, what string, handle H) (*T, error) {
	if found, ok := table[handle]; ok {
		return found, nil
	}
	return nil, fmt.Errorf("%s %#x is unknown to this host device, or was destroyed", what, uint64(handle))
}

// Close waits for queued work, unless the device is lost. It frees whatever is still held and reports it as an error.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return errClosed
	}
	d.closed = true
	if len(d.busy) > 0 {
		d.drained = make(chan struct{})
		_ = d.waitUnlocked(context.Background(), d.drained) // a lost device is closed all the same
	}
	d.activeOps.Wait()
	return errors.Join(d.leaks(), d.freeAll())
}

func (d *Device) leaks() error {
	allocations, mappings := 0, 0
	for _, r := range d.regions.Values() {
		if r.page != nil {
			mappings++
		} else {
			allocations++
		}
	}
	var held []string
	note := func(what string, count int) {
		if count > 0 {
			held = append(held, fmt.Sprintf("%s: %d", what, count))
		}
	}
	note("allocations", allocations)
	note("reservations", d.reservations.Len())
	note("pages", len(d.pages))
	note("mappings", mappings)
	note("registered words", d.words.Len())
	note("pools", len(d.pools))
	note("streams", len(d.streams))
	note("adopted streams", len(d.adopted))
	note("events", len(d.events))
	note("graphs", len(d.graphs))
	if held == nil {
		return nil
	}
	return fmt.Errorf("the host device was closed with these still held: %s", strings.Join(held, ", "))
}

func (d *Device) freeAll() error {
	var errs []error
	for _, r := range d.regions.Values() {
		if r.direct() {
			errs = append(errs, hostmem.Free(r.addr, r.size))
		}
	}
	for _, r := range d.reservations.Values() {
		errs = append(errs, unreserveAddresses(r.addr, r.size))
	}
	for _, p := range d.pools {
		for segment := range p.segments {
			errs = append(errs, d.freeRegion(segment))
		}
	}
	for _, p := range d.pages {
		errs = append(errs, p.closeFile())
	}
	if d.file != nil {
		errs = append(errs, d.file.close())
	}
	d.regions.Clear()
	d.reservations.Clear()
	d.pages, d.pools, d.streams, d.adopted, d.events = nil, nil, nil, nil, nil
	return errors.Join(errs...)
}
