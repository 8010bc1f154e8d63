package soak

import (
	"math/rand/v2"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

const (
	kib = bytesize.KiB
	mib = bytesize.MiB
	gib = bytesize.GiB
)

// scale is the sizes for one sort of device.
type scale struct {
	large int // the most for an ordinary buffer
	huge  int // for the one buffer at a time that is larger
	limit int // of a pool under pressure
}

var (
	hostScale = scale{large: 3 * mib, huge: 20 * mib, limit: 64 * mib}
	// The race detector takes several times the memory of every slice.
	raceScale = scale{large: 5 * mib / 4, huge: 9 * mib, limit: 48 * mib}
	gpuScale  = scale{large: 48 * mib, huge: 3 * gib, limit: 384 * mib}
)

const (
	small = 64 * kib
	// hostCapacity is little enough that the host device is sometimes full.
	hostCapacity = 448 * mib
)

// target names the device and the libraries. The zero value is the device under test, with the real ones.
type target struct{ device, cuda, nccl string }

// world is what all workers share.
type world struct {
	t    *testing.T
	seed uint64
	dog  *watchdog
	target
	scale

	dev    *gpumem.Device
	driver *faulty.Device // only keeps account; no call is made to fail
	onHost bool
	onGPU  bool // and not the stand-in
	noise  []byte
	folder string

	allocators
	sharing
	tenancy
	mapped
	files  *httptest.Server // of the folder
	engine *cabi.Allocator
	// halfTime is when unknown streams begin. From then on a member can sleep only while nobody captures.
	halfTime time.Time
	echo     *gpumem.Kernel
	common   []*gpumem.Stream // for any worker
	comm     communicator

	// One worker at a time does each of these.
	hugeTurn, sleepTurn, limitTurn, rankTurn, observeTurn sync.Mutex

	tallies             []*tally
	leftOut             []string
	verified, evictions atomic.Int64
	wrapped             atomic.Int64 // buffers whose release is still to come
}

func (w *world) onStandIn() bool { return w.cuda != "" }

func (w *world) open(one *worker) {
	var err error
	w.dev, w.driver, err = testdev.OpenWith(w.device, testdev.Options{HostCapacity: hostCapacity, Library: w.cuda}, nil)
	one.ok(err)
	w.onHost, w.scale = w.dev.Info().Backend == "host", hostScale
	if w.onGPU = !w.onHost && !w.onStandIn(); w.onGPU {
		w.scale = gpuScale
	} else if standin.Race() {
		w.scale = raceScale
	}
	w.noise = make([]byte, mib+7) // Odd, so that no two pages of a buffer are alike.
	_, _ = rand.NewChaCha8([32]byte{}).Read(w.noise)

	w.folder = w.t.TempDir()

	one.ok(w.dev.Preload())
	one.loadKernel()
	w.common = []*gpumem.Stream{one.newStream(), one.newStream()}
	one.openAllocators()
	one.openHostmaps()
	one.openEngine()
	one.openFileServer()
	one.openSharing()
	one.openTenancy()
	one.openNCCL()
	w.choose()
}

func (w *world) close(one *worker) {
	one.s = one.newStream()
	one.emptyMailboxes()
	one.leave()
	one.closeNCCL()
	one.closeTenancy()
	one.closeSharing()
	w.files.Close()
	one.ok(w.engine.Close())
	one.closeHostmaps()
	one.closeAllocators()
	one.closeKeeper()
	one.expect(w.wrapped.Load() == 0, "%d wrapped buffers were never released", w.wrapped.Load())
	one.ok(w.dev.Close())
	left := w.driver.Outstanding()
	one.expect(len(left) == 0, "left in the driver: %q", left)
}
