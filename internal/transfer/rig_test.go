package transfer_test

import (
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/transfer"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

var (
	defaults = transfer.Defaults()
	// streamShare is the most staging memory that one stream holds.
	streamShare = defaults.StreamSlots * defaults.SlotSize
	kinds       = []gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed}
)

var raceDetector bool

// copier adds to the rig the staged copies under test, below the public API.
type copier struct{ testdev.Rig }

func newCopier(t *testing.T) copier { return copier{testdev.NewRig(t)} }

func copierOn(t *testing.T, dev *gpumem.Device) copier { return copier{testdev.RigOn(t, dev)} }

func (r copier) onNewStream() copier { return copier{r.On(r.NewStream())} }

// briefly is r with a context that ends while a call is blocked.
func (r copier) briefly() copier { return copier{r.Within(150 * time.Millisecond)} }

func (r copier) pinnedSlice(size int) []byte {
	data, err := r.Alloc(gpumem.Pinned, size).Bytes()
	r.OK(err)
	return data
}

func inner(b gpumem.Buffer) core.Buffer { return core.Handle(b).Buffer() }

func (r copier) upload(b gpumem.Buffer, data []byte) error {
	return ops.Upload(r.Ctx, inner(b), (*core.Stream)(r.S), data)
}

func (r copier) download(data []byte, b gpumem.Buffer) error {
	return ops.Download(r.Ctx, inner(b), (*core.Stream)(r.S), data)
}

func (r copier) load(progress func(int), loads ...ops.LoadItem) error {
	return ops.Load(r.Ctx, (*core.Stream)(r.S), func(yield func(ops.LoadItem, error) bool) {
		for _, l := range loads {
			if !yield(l, nil) {
				return
			}
		}
	}, progress)
}

type readerFunc func(p []byte, offset int64) (int, error)

func (f readerFunc) ReadAt(p []byte, offset int64) (int, error) { return f(p, offset) }
