// Package faulty wraps a device for tests. It fails chosen calls, and keeps account of what callers hold and of the
// rules they break.
//
// A failed call never reaches the device, so a failed release leaves its object outstanding.
package faulty

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
)

// ErrInjected is the failure that FailNth causes.
var ErrInjected = errors.New("injected fault")

// Device is a driver.Device that passes calls on to another.
type Device struct {
	inner    driver.Device
	optional driver.Extensions // inner's

	mu         sync.Mutex // never held across a call to inner or to failWhen
	calls      int
	failAt     int
	fired      bool
	polled     map[need]bool // since the last call that was no poll; nil unless CountPollsOnce
	failWhen   func(method string) error
	hidden     map[driver.Feature]bool
	capturing  map[driver.Stream]bool // by SetCapturing
	captures   captures
	held       map[object]int // counted, since a stream can be adopted twice
	mappings   map[uintptr]int
	violations []string
	closed     bool
	hasPeers   bool
}

var _ driver.Device = (*Device)(nil)

// Wrap returns a device that behaves as inner does until told otherwise.
func Wrap(inner driver.Device) *Device {
	return &Device{
		inner:     inner,
		optional:  inner.Optional(),
		hidden:    map[driver.Feature]bool{},
		capturing: map[driver.Stream]bool{},
		captures:  captures{map[driver.Stream]driver.Stream{}, map[driver.Event]driver.Stream{}},
		held:      map[object]int{},
		mappings:  map[uintptr]int{},
	}
}

// Optional wraps each extension that the inner device has.
func (d *Device) Optional() driver.Extensions {
	e := d.optional
	for _, field := range []any{
		&e.VirtualMemory, &e.Pools, &e.ManagedMemory, &e.Modules, &e.Sharing, &e.LegacyIPC, &e.Multicast, &e.Fabric, &e.Peers, &e.HostMapping,
	} {
		if extension := reflect.ValueOf(field).Elem(); !extension.IsNil() {
			extension.Set(reflect.ValueOf(d))
		}
	}
	return e
}

// Calls counts the fallible calls so far: all but Info, Supports, Optional, Latch, Granularity and Close.
func (d *Device) Calls() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.calls
}

// CountPollsOnce leaves out of Calls and FailNth each EventDone and StreamIdle that only repeats a question. A wait makes
// anything from one to thousands of those, as the scheduler has it.
func (d *Device) CountPollsOnce() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.polled = map[need]bool{}
}

// repeatsPoll needs d.mu.
func (d *Device) repeatsPoll(method string, needs []need) bool {
	if d.polled == nil || method != "EventDone" && method != "StreamIdle" {
		clear(d.polled)
		return false
	}
	repeats := d.polled[needs[0]]
	d.polled[needs[0]] = true
	return repeats
}

// FailNth makes the nth fallible call from now, counted from 1, fail with ErrInjected. Zero fails none.
func (d *Device) FailNth(n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failAt, d.fired = d.calls+n, false
}

// Fired reports whether a call has been made to fail since the last FailNth or FailWhen.
func (d *Device) Fired() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.fired
}

// FailWhen fails each fallible call with what choose returns for its method's name, unless that is nil.
// Choose runs on the caller's goroutine with no lock held, so it may block. A nil choose fails none.
func (d *Device) FailWhen(choose func(method string) error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failWhen, d.fired = choose, false
}

// Hide makes the device lack a feature. Calls that need it fail, and are violations.
func (d *Device) Hide(f driver.Feature) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.hidden[f] = true
}

// SetCapturing makes Capturing report true for s, as if another library had begun a capture. Record and StreamIdle on
// it are then violations.
func (d *Device) SetCapturing(s driver.Stream, capturing bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.capturing[s] = capturing
}

// Outstanding lists what is still held, and then each violation so far.
func (d *Device) Outstanding() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	var list []string
	for o, count := range d.held {
		list = append(list, slices.Repeat([]string{o.String()}, count)...)
	}
	for addr, size := range d.mappings {
		list = append(list, object{"mapping", uint64(addr), size}.String())
	}
	slices.Sort(list)
	return append(list, d.violations...)
}

func (d *Device) violate(method, problem string) error {
	err := fmt.Errorf("violation: %s %s", method, problem)
	d.violations = append(d.violations, err.Error())
	return err
}

// need is something that a call requires of the caller. It is checked with d.mu held.
type need interface {
	// problem is empty if the need is met.
	problem(d *Device) string
}

// enter counts a call and decides whether it may go on. One that breaks a rule may not: it could crash a real driver.
func (d *Device) enter(method string, needs ...need) error {
	choose, err := d.admit(method, needs)
	if err != nil || choose == nil {
		return err
	}
	if err = choose(method); err != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.fired = true
	}
	return err
}

func (d *Device) admit(method string, needs []need) (choose func(string) error, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	counts := !d.repeatsPoll(method, needs)
	if counts {
		d.calls++
	}
	if d.closed {
		return nil, d.violate(method, "after Close")
	}
	for _, n := range needs {
		if problem := n.problem(d); problem != "" {
			return nil, d.violate(method, problem)
		}
	}
	if counts && d.calls == d.failAt {
		d.fired = true
		return nil, fmt.Errorf("%s: %w", method, ErrInjected)
	}
	return d.failWhen, nil
}

func (d *Device) call(method string, fn func() error, needs ...need) error {
	if err := d.enter(method, needs...); err != nil {
		return err
	}
	return fn()
}

func query[T any](d *Device, method string, fn func() (T, error), needs ...need) (result T, err error) {
	if err := d.enter(method, needs...); err != nil {
		return result, err
	}
	return fn()
}

// create is query for a call whose result the caller then holds.
func create[T any](d *Device, method string, fn func() (T, error), name func(T) object, needs ...need) (T, error) {
	result, err := query(d, method, fn, needs...)
	if err == nil {
		d.count(name(result), 1)
	}
	return result, err
}

// release strikes o off before the call, after which another goroutine may be given the same handle.
func (d *Device) release(method string, o object, fn func() error, needs ...need) error {
	if err := d.enter(method, append(needs, o)...); err != nil {
		return err
	}
	d.count(o, -1)
	err := fn()
	if err != nil {
		d.count(o, 1)
	}
	return err
}

func (d *Device) count(o object, change int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.held[o] += change; d.held[o] <= 0 {
		delete(d.held, o)
	}
}
