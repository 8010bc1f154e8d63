package hostmap

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
)

// Strategy is how the CPU reaches the device's memory. More may be added.
type Strategy uint8

const (
	// Auto is the first of NUMA, GDRCopy and Mirror that works.
	Auto Strategy = iota
	// NUMA maps the memory of a GPU that is a NUMA node, as on Grace Hopper. It has not yet run on such hardware.
	NUMA
	// GDRCopy maps GPU memory through libgdrapi. The CPU's reads are slow. It has not yet run on hardware.
	GDRCopy
	// Mirror keeps a pinned copy of GPU memory, between which Flush and Fetch copy the ranges named.
	Mirror
	// Managed is memory that migrates to whichever side touches it, which is slow for small updates. Auto never
	// chooses it.
	Managed
)

var strategies = [...]struct {
	name string
	open func(*core.Device, Config) (source, error)
}{
	Auto:    {name: "auto"},
	NUMA:    {"numa", openNUMA},
	GDRCopy: {"gdrcopy", openGDRCopy},
	Mirror:  {"mirror", openMirror},
	Managed: {"managed", openManaged},
}

// String is "auto", "numa", "gdrcopy", "mirror" or "managed".
func (s Strategy) String() string {
	if int(s) >= len(strategies) {
		return fmt.Sprintf("Strategy(%d)", uint8(s))
	}
	return strategies[s].name
}

// Skipped is a strategy that [Auto] tried and passed over.
type Skipped struct {
	Strategy Strategy
	// Reason wraps [errors.ErrUnsupported] if the machine lacks something. Otherwise the strategy was offered and failed.
	Reason error

	_ struct{}
}
