package faulty

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

// object is something that a caller holds. As a need, it must be held.
type object struct {
	what string
	id   uint64
	size int // 0 where the releasing call names none
}

func (o object) String() string {
	if o.size == 0 {
		return fmt.Sprintf("%s %#x", o.what, o.id)
	}
	return fmt.Sprintf("%s %#x of %d bytes", o.what, o.id, o.size)
}

func (o object) problem(d *Device) string {
	if d.held[o] > 0 {
		return ""
	}
	return "on unknown or released " + o.String()
}

func page(p driver.Page) object      { return object{what: "page", id: uint64(p)} }
func pool(p driver.Pool) object      { return object{what: "pool", id: uint64(p)} }
func block(addr uintptr) object      { return object{what: "pool allocation", id: uint64(addr)} }
func event(e driver.Event) object    { return object{what: "event", id: uint64(e)} }
func owned(s driver.Stream) object   { return object{what: "stream", id: uint64(s)} }
func adopted(s driver.Stream) object { return object{what: "adopted stream", id: uint64(s)} }

func reservation(addr uintptr, size int) object { return object{"reservation", uint64(addr), size} }

func allocation(kind driver.Kind, addr uintptr, size int) object {
	return object{kind.String() + " allocation", uint64(addr), size}
}

// stream must be the caller's own, or adopted.
type stream driver.Stream

func (s stream) problem(d *Device) string {
	if d.held[adopted(driver.Stream(s))] > 0 {
		return ""
	}
	return owned(driver.Stream(s)).problem(d)
}

// uncaptured is a stream that must not be capturing either.
type uncaptured driver.Stream

func (s uncaptured) problem(d *Device) string {
	if _, capturing := d.captures.streams[driver.Stream(s)]; capturing {
		return onCapturing(driver.Stream(s))
	}
	return recordable(s).problem(d)
}

// recordable is a stream that may be in a capture that BeginCapture began, but not marked by SetCapturing.
type recordable driver.Stream

func (s recordable) problem(d *Device) string {
	if d.capturing[driver.Stream(s)] {
		return onCapturing(driver.Stream(s))
	}
	return stream(s).problem(d)
}

func onCapturing(s driver.Stream) string { return fmt.Sprintf("on capturing stream %#x", uintptr(s)) }

// feature must not be hidden.
type feature driver.Feature

const (
	virtualMemory = feature(driver.FeatureVirtualMemory)
	driverPool    = feature(driver.FeatureDriverPool)
	managedMemory = feature(driver.FeatureManagedMemory)
)

func (f feature) problem(d *Device) string {
	if d.hidden[driver.Feature(f)] {
		return "without the feature " + string(f)
	}
	return ""
}

// mapped must be a run of whole mappings.
type mapped struct {
	addr uintptr
	size int
}

func (m mapped) problem(d *Device) string {
	for done := 0; done != m.size; {
		size := d.mappings[m.addr+uintptr(done)]
		if done += size; size == 0 || done > m.size {
			return fmt.Sprintf("on %d bytes at %#x, which are not whole mappings", m.size, m.addr)
		}
	}
	return ""
}

// vacant must hold no mapping.
type vacant mapped

func (v vacant) problem(d *Device) string {
	for addr := range d.mappings {
		if addr >= v.addr && addr-v.addr < uintptr(v.size) {
			return fmt.Sprintf("on %d bytes at %#x, which still hold a mapping", v.size, v.addr)
		}
	}
	return ""
}

// takeMappings strikes off a run of mappings and returns them.
func (d *Device) takeMappings(addr uintptr, size int) map[uintptr]int {
	d.mu.Lock()
	defer d.mu.Unlock()
	taken := map[uintptr]int{}
	for end := addr + uintptr(size); addr < end && d.mappings[addr] > 0; addr += uintptr(taken[addr]) {
		taken[addr] = d.mappings[addr]
		delete(d.mappings, addr)
	}
	return taken
}

func (d *Device) addMapping(addr uintptr, size int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.mappings[addr] = size
}

// noCapture is the need of a call that would break any stream's capture.
type noCapture struct{}

func (noCapture) problem(d *Device) string {
	for s := range d.captures.streams {
		return onCapturing(s)
	}
	return ""
}
