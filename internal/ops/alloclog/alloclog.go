// Package alloclog turns what a device's observers see into a sequence of changes that can be replayed, and writes
// that as an RMM log.
package alloclog

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/tidwall/btree"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/tracelog"
	"github.com/gpumem/gpumem/internal/driver"
)

const traceVariable = "GPUMEM_TRACE"

// filter picks the changes that can be replayed.
type filter struct {
	kinds []driver.Kind
	keep  func(core.Change)

	mu   sync.Mutex
	live btree.Map[uintptr, *core.Allocation]
}

// Replayable makes an observer's See, which calls keep, one call at a time, for each change to memory of the kinds. It
// leaves out empty allocations, and those inside others, as when an allocator's Resource draws on another allocator.
func Replayable(kinds []driver.Kind, keep func(core.Change)) (see func(core.Change)) {
	return (&filter{kinds: kinds, keep: keep}).see
}

func (f *filter) see(c core.Change) {
	a := c.Allocation
	if a.Size == 0 || !slices.Contains(f.kinds, a.Allocator.Kind()) {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	switch c.Op {
	case core.Allocated, core.Found:
		if f.overlaps(a) {
			return
		}
		f.live.Set(a.Addr, a)
	case core.Freed:
		if kept, _ := f.live.Get(a.Addr); kept != a {
			return
		}
		f.live.Delete(a.Addr)
	case core.Failed:
	}
	f.keep(c)
}

func (f *filter) overlaps(a *core.Allocation) (found bool) {
	f.live.Descend(a.Addr+uintptr(a.Size)-1, func(addr uintptr, below *core.Allocation) bool {
		found = addr+uintptr(below.Size) > a.Addr
		return false
	})
	return found
}

var actions = [...]string{
	core.Allocated: tracelog.Allocate, core.Found: tracelog.Allocate, core.Freed: tracelog.Free, core.Failed: tracelog.AllocateFailure,
}

// Start writes d's changes to log until stop is called or the device closes. stop closes log.
func Start(d *core.Device, log *tracelog.Live, kinds []driver.Kind) (stop func() error, err error) {
	detach, err := d.Observe(core.Observer{
		See: Replayable(kinds, func(c core.Change) {
			a := c.Allocation
			log.Add(tracelog.Row{Action: actions[c.Op], Pointer: uint64(a.Addr), Size: a.Size, Stream: uint64(a.Stream.Handle())})
		}),
		AfterSee: log.WriteDue,
	})
	if err != nil {
		return nil, errors.Join(err, log.Close())
	}
	finish := func() error {
		detach()
		return log.Close()
	}
	forget := d.OnClose(func() error {
		_ = finish() // The log keeps its own error, which is no reason for the device's Close to fail.
		return nil
	})
	return func() error {
		forget()
		return finish()
	}, nil
}

// StartIfAsked serves $GPUMEM_TRACE. Whoever sets it cannot change the program, so notes go to stderr.
func StartIfAsked(d *core.Device) error {
	path, device := os.Getenv(traceVariable), d.Info().Name()
	if strings.TrimSpace(path) == "" {
		return nil
	}
	file, direct, err := tracelog.Create(path, rankTag())
	if err != nil {
		return fmt.Errorf("%s=%q: cannot record there: %w", traceVariable, path, err)
	}
	if file.Name() != path {
		fmt.Fprintf(os.Stderr, "gpumem: %s: recording %s to %q\n", traceVariable, device, file.Name())
	}
	report := func(err error) {
		if err != nil {
			fmt.Fprintf(os.Stderr, "gpumem: %s: the recording of %s has stopped: %q\n", traceVariable, device, err)
		}
	}
	d.OnClose(func() error {
		report(file.Close())
		return nil
	})
	_, err = Start(d, tracelog.NewLive(file, tracelog.LiveConfig{Direct: direct, Failed: report}), []driver.Kind{driver.GPU})
	d.OnClose(d.RefuseIfHeld) // It runs before the two above, so that a Close that is refused does not end the log.
	return err
}

func rankTag() string {
	rank, err := strconv.ParseUint(cmp.Or(os.Getenv("RANK"), os.Getenv("OMPI_COMM_WORLD_RANK")), 10, 31)
	if err != nil {
		return ""
	}
	return fmt.Sprintf("rank%d", rank)
}
