package gpumem

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/display"
)

// Kind is where memory lives. More kinds may be added.
type Kind uint8

// The kinds of memory.
const (
	// GPU is device memory, which the CPU may not touch, even on the host device.
	GPU Kind = Kind(driver.GPU)
	// Host is ordinary memory outside the Go heap, which kernels may not touch.
	Host Kind = Kind(driver.Host)
	// Pinned is page-locked host memory, which the GPU reads and writes at the speed of its link.
	Pinned Kind = Kind(driver.Pinned)
	// Managed is memory that migrates to whichever side touches it.
	Managed Kind = Kind(driver.Managed)
)

// String is "gpu", "host", "pinned" or "managed".
func (k Kind) String() string { return driver.Kind(k).String() }

// MarshalText gives the name, as String does.
func (k Kind) MarshalText() ([]byte, error) {
	return marshalEnum("kind of memory", k, driver.KindCount-1)
}

// UnmarshalText takes a name that String gives, in any case.
func (k *Kind) UnmarshalText(text []byte) error {
	return unmarshalEnum("kind of memory", k, driver.KindCount-1, text)
}

// Advice is a hint about how [Managed] memory will be used. More may be added.
type Advice uint8

// The hints. They add up until NoAdvice clears them.
const (
	// NoAdvice is how memory starts.
	NoAdvice Advice = Advice(driver.AdviseNone)
	// ReadMostly keeps a copy at each reader, and makes writes dear.
	ReadMostly Advice = Advice(driver.AdviseReadMostly)
	// PreferGPU and PreferHost say where the memory should stay.
	PreferGPU  Advice = Advice(driver.AdvisePreferGPU)
	PreferHost Advice = Advice(driver.AdvisePreferHost)
	// AccessedByGPU and AccessedByHost keep the memory mapped for that side wherever it lives.
	AccessedByGPU  Advice = Advice(driver.AdviseAccessedByGPU)
	AccessedByHost Advice = Advice(driver.AdviseAccessedByHost)
)

// String is a few words, such as "read mostly".
func (a Advice) String() string {
	return display.Enum("Advice", a, "no advice", "read mostly", "prefer gpu", "prefer host", "accessed by gpu", "accessed by host")
}
