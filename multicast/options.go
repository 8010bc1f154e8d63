package multicast

import (
	"errors"
	"fmt"
	"math"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

// Path is how collectives move data. The zero value lets the ranks choose. More may be added.
type Path uint8

// The paths.
const (
	// Peer is kernels over the peers' addresses.
	Peer Path = iota + 1
	// Switch is the driver's multicast object. It needs gpumem.FeatureMulticast and two or more ranks, with a GPU each.
	// It has not yet run on hardware.
	Switch
)

// String is "peer", "switch" or "any".
func (p Path) String() string { return display.Enum("Path", p, "any", "peer", "switch") }

// Handles is how blocks reach the other ranks. The zero value lets the ranks choose. More may be added.
type Handles uint8

// The kinds of handle.
const (
	// Descriptors are file descriptors, which pass within one node.
	Descriptors Handles = iota + 1
	// Fabric handles cross nodes. They need gpumem.FeatureFabric, and have not yet run on hardware.
	Fabric
)

// String is "descriptors", "fabric" or "any".
func (h Handles) String() string { return display.Enum("Handles", h, "any", "descriptors", "fabric") }

// BarrierKind is how the ranks' streams wait for each other in a collective. The zero value lets the ranks choose. More may
// be added.
type BarrierKind uint8

// The kinds of barrier.
const (
	// Flags lie in device memory, and the collective's own kernel spins on them, so it takes one launch. It is chosen
	// where the ranks' kernels can run at the same time.
	Flags BarrierKind = iota + 1
	// StreamOps are stream memory operations before and after the kernel. They are chosen for processes that share a GPU,
	// and on the host device.
	StreamOps
)

// String is "flags", "stream-ops" or "any".
func (k BarrierKind) String() string {
	return display.Enum("BarrierKind", k, "any", "flags", "stream-ops")
}

// Info is what the ranks chose.
type Info struct {
	Path    Path
	Handles Handles
	// Reason says why the path is not Switch.
	Reason string
	// Signals says in words how streams wait in Wait, and with StreamOps.
	Signals string

	Barrier BarrierKind
	// BarrierReason says why that is not Flags.
	BarrierReason string
	// OneShotLimit is the most bytes for which every rank sums all of a tensor. Above it each sums a share and sends that to
	// the others, as it does if the tensor's offset or size is no multiple of 16.
	OneShotLimit int
	// OneLaunchLimit is the most bytes of a collective that takes one launch. It is math.MaxInt with a GPU for each rank.
	// Ranks that share one run a larger collective between two kernels that only wait.
	OneLaunchLimit int

	_ [0]func()
}

// String is one line.
func (i Info) String() string {
	text := fmt.Sprintf("path %v, handles %v, signals by %s", i.Path, i.Handles, i.Signals)
	if i.Barrier == Flags {
		text += ", barrier by flags, one-shot up to " + bytesize.Format(i.OneShotLimit)
	}
	if i.Barrier == Flags && i.OneLaunchLimit < math.MaxInt {
		text += ", one launch up to " + bytesize.Format(i.OneLaunchLimit)
	}
	if i.BarrierReason != "" {
		text += "; no flags: " + i.BarrierReason
	}
	if i.Reason != "" {
		text += "; no switch: " + i.Reason
	}
	return text
}

// Option is a setting of [Alloc]. All ranks must give the same.
type Option func(*request)

// WithPath forces a path. If it cannot work on some rank, all get an error.
func WithPath(path Path) Option { return func(r *request) { r.path = path } }

// WithHandles forces a kind of handle. If it cannot work on some rank, all get an error.
func WithHandles(handles Handles) Option { return func(r *request) { r.handles = handles } }

// WithBarrier forces a kind of barrier. Flags suit processes that share a GPU only under NVIDIA's MPS; without it each
// collective waits for their time slices.
func WithBarrier(kind BarrierKind) Option { return func(r *request) { r.barrier = kind } }

// WithDeviceFault makes work on the memory fault when the group has failed, or the ranks' kernels differ. That loses the
// device, so all its streams report an error. It is for streams that another library waits for, which cannot see a stream
// that gpumem has marked failed.
func WithDeviceFault() Option { return func(r *request) { r.deviceFault = true } }

// WithLabel says what the memory is for, such as a name or a layout, so that ranks which differ get group.ErrMismatch.
func WithLabel(label string) Option { return func(r *request) { r.label = label } }

// request is what the ranks must agree on.
type request struct {
	size        int
	path        Path
	handles     Handles
	barrier     BarrierKind
	deviceFault bool
	label       string
	tensor      string // the type and shape, if any
	// firstCount is where counters start. Tests move it to where they wrap.
	firstCount uint32
}

func (r request) check() error {
	switch {
	case r.size == 0:
		return errors.New("the size is 0; each rank's block needs at least one byte")
	case r.path > Switch:
		return fmt.Errorf("%v is not a path; use Peer or Switch", r.path)
	case r.handles > Fabric:
		return fmt.Errorf("%v is not a kind of handle; use Descriptors or Fabric", r.handles)
	case r.barrier > StreamOps:
		return fmt.Errorf("%v is not a kind of barrier; use Flags or StreamOps", r.barrier)
	}
	return core.CheckSize("the size", r.size)
}

func (r request) String() string {
	text := fmt.Sprintf("%d bytes", r.size)
	if r.tensor != "" {
		text += " of " + r.tensor
	}
	if r.label != "" {
		text += fmt.Sprintf(" labelled %q", r.label)
	}
	if r.path != 0 || r.handles != 0 {
		text += fmt.Sprintf(" (path %v, handles %v)", r.path, r.handles)
	}
	if r.barrier != 0 || r.deviceFault {
		text += fmt.Sprintf(" (barrier %v, device fault %t)", r.barrier, r.deviceFault)
	}
	return text
}
