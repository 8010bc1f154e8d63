package core

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/quota"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Device is an open device and everything made from it.
type Device struct {
	// Read on the fast paths, and not written while the device works.
	latch    *driver.Latch
	defaults [driver.KindCount]*Allocator
	freed    quota.Signal

	drv     driver.Device
	info    driver.Info
	name    string
	logger  *slog.Logger
	fences  *timeline.Events
	wrapped [driver.KindCount]*Allocator // they own the entries of wrapped memory
	ops     Operations

	observers observers
	checker   *streamrace.Checker // nil unless an observer asks for races
	copied    copyCounts

	engineBudget *Budget // nil unless an engine has put all its pools under one

	gate      gate
	releases  backlog.Backlog
	addresses atomic.Int64
	reserved  [driver.KindCount]quota.Meter

	closing lockrank.Mutex[lockrank.DeviceClose] // held through Close

	mu          lockrank.Mutex[lockrank.Device]
	allocators  []*Allocator // by slot; nil where one has closed
	nextSerial  int          // allocators so far
	closedUsage [driver.KindCount]Usage
	streams     map[*Stream]struct{}
	byHandle    map[driver.Stream]*Stream // the newest of those for each handle, but not an engine's
	draining    []*timeline.Timeline      // of closed streams that may still have work
	events      map[*Event]struct{}
	graphs      map[*Graph]struct{}
	children    []*child
	failures    []Failure // newest first
}

// child is something that a feature package has made from the device.
type child struct{ close func() error }

// Operations is the state that package ops keeps for a device.
type Operations interface {
	// StagingBytes is the pinned memory that copies have reserved.
	StagingBytes() int
	// TrimStaging gives back the part of that which is idle.
	TrimStaging(ctx context.Context) error
	// Close is called once the device takes no more calls and its streams have finished, before its allocators close.
	Close() error
}

// NewDevice takes over an open driver. newOps may make internal pools.
func NewDevice(drv driver.Device, logger *slog.Logger, newOps func(*Device) Operations) *Device {
	info := drv.Info()
	d := &Device{
		drv: drv, info: info, name: info.Name(), latch: drv.Latch(), logger: logger.With("device", info.Name()),
		fences: timeline.NewEvents(drv), byHandle: map[driver.Stream]*Stream{},
		streams: map[*Stream]struct{}{}, events: map[*Event]struct{}{}, graphs: map[*Graph]struct{}{},
	}
	d.gate.init()
	for kind := range driver.Kind(driver.KindCount) {
		d.defaults[kind] = d.builtinPool(kind.String(), kind, roleDefault)
	}
	for kind := range driver.Kind(driver.KindCount) {
		d.wrapped[kind] = d.newWrapAllocator(kind)
	}
	d.ops = newOps(d)
	return d
}

// Enter keeps the driver open until Exit. It fails for a device that is nil or closed.
func (d *Device) Enter() error {
	if d == nil || d.drv == nil {
		return errNoDevice
	}
	if !d.gate.enter() {
		return errDeviceClosed
	}
	return nil
}

// Exit ends a successful Enter.
func (d *Device) Exit() { d.gate.exit() }

// Driver may be called between Enter and Exit, or while one of the device's buffers is acquired or held.
func (d *Device) Driver() driver.Device { return d.drv }

// Operations is what newOps returned.
func (d *Device) Operations() Operations { return d.ops }

// Releases keeps the releases that failed, for Close to try again.
func (d *Device) Releases() *backlog.Backlog { return &d.releases }

// AddProbe is documented in package timeline.
func (d *Device) AddProbe(probe func()) (remove func()) { return d.fences.AddProbe(probe) }

// Logger is never nil.
func (d *Device) Logger() *slog.Logger { return d.logger }

// Info is the zero value for a nil device.
func (d *Device) Info() driver.Info {
	if d == nil {
		return driver.Info{}
	}
	return d.info
}

// Default is the default pool of a kind, or nil.
func (d *Device) Default(kind driver.Kind) *Allocator {
	if d == nil || kind >= driver.KindCount {
		return nil
	}
	return d.defaults[kind]
}

// Call runs fn between Enter and Exit.
func (d *Device) Call(fn func(driver.Device) error) error {
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Exit()
	return fn(d.drv)
}

// OnClose has Close call closeChild, newest first, while the device still works. Call forget once the child has
// closed by other means.
func (d *Device) OnClose(closeChild func() error) (forget func()) {
	c := &child{closeChild}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.children = append(d.children, c)
	return func() { d.forgetChild(c) }
}

// Close waits for queued work and releases everything.
func (d *Device) Close() error {
	if d == nil || d.drv == nil {
		return nil
	}
	d.closing.Lock()
	defer d.closing.Unlock()
	if d.gate.isShut() {
		return nil
	}
	if err := d.refuseIfCapturing(); err != nil {
		return err
	}
	errs, refused := d.closeChildren()
	if refused {
		return errors.Join(errs...)
	}
	if err := d.RefuseIfHeld(); err != nil {
		return errors.Join(append(errs, err)...)
	}

	d.gate.shut()
	for _, a := range d.liveAllocators() {
		a.shut() // ends the waits for memory that would keep the gate open
	}
	<-d.gate.empty
	d.closeGraphs()
	errs = append(errs, d.closeStreams(), d.ops.Close())
	// Newest first, since an allocator's Resource may draw on an older one.
	for _, a := range slices.Backward(d.liveAllocators()) {
		errs = append(errs, a.close())
	}
	for _, e := range keys(&d.mu, &d.events) {
		e.Close()
	}
	d.fences.Settle()
	for _, t := range d.draining {
		t.Abandon()
	}
	errs = append(errs, d.retryReleases())
	return errors.Join(append(errs, d.drv.Close())...)
}

// closeChildren stops at one that refuses with ErrBusy, and keeps it and the older ones for the next Close.
func (d *Device) closeChildren() (errs []error, refused bool) {
	d.mu.Lock()
	children := slices.Clone(d.children)
	d.mu.Unlock()
	for _, c := range slices.Backward(children) {
		err := c.close()
		if errs = append(errs, err); errors.Is(err, ErrBusy) {
			return errs, true
		}
		d.forgetChild(c)
	}
	return errs, false
}

func (d *Device) forgetChild(c *child) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.children = slices.DeleteFunc(d.children, func(other *child) bool { return other == c })
}

func (d *Device) closeStreams() error {
	var errs []error
	// A borrowed handle may be one that another of the streams destroys.
	streams := keys(&d.mu, &d.streams)
	for _, owned := range []bool{false, true} {
		for _, s := range streams {
			if s.owned == owned {
				errs = append(errs, tryThrice(s.Close))
			}
		}
	}
	d.mu.Lock()
	var marks []timeline.Mark
	for _, t := range d.draining {
		marks = append(marks, t.Now())
	}
	d.mu.Unlock()
	return errors.Join(append(errs, AwaitAll(marks))...)
}

func (d *Device) retryReleases() error {
	d.fences.Trim(&d.releases)
	if err := d.releases.Retry(); err != nil && d.latch.Err() == nil {
		return fmt.Errorf("could not release everything: %w", err)
	}
	return nil
}

func keys[K comparable](mu sync.Locker, set *map[K]struct{}) []K {
	mu.Lock()
	defer mu.Unlock()
	return slices.Collect(maps.Keys(*set))
}

// Lost asks the driver whether the device has had a fatal error, and returns that.
func (d *Device) Lost() error {
	_, _ = d.drv.Available() // Any call that needs the context trips the latch.
	return d.latch.Err()
}

// AwaitAll waits until no work before the marks can touch memory any more, which holds on a lost device too.
func AwaitAll(marks []timeline.Mark) error {
	for _, m := range marks {
		err := tryThrice(func() error { return m.AwaitPastCapture(context.Background()) })
		if err != nil && !errors.Is(err, driver.ErrDeviceLost) {
			return err
		}
	}
	return nil
}

// tryThrice repeats a step of a release that fails, where the caller has no way to try again later.
func tryThrice(step func() error) (err error) {
	for range 3 {
		if err = step(); err == nil {
			break
		}
	}
	return err
}

// SharesDriver reports whether the devices can use each other's events and pinned memory.
func (d *Device) SharesDriver(other *Device) bool {
	return d == other || d.info.CUDA && other.info.CUDA
}

// Undo runs steps from the last to the first. It stops at one that fails, and Close goes on from there.
func (d *Device) Undo(steps []func() error) {
	undo := backlog.Steps(steps)
	d.releases.Do(undo.Run)
}
