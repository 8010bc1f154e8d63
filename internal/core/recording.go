package core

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

	"github.com/gpumem/gpumem/internal/diag/tracelog"
	"github.com/gpumem/gpumem/internal/driver"
)

const traceVariable = "GPUMEM_TRACE"

// recording picks the changes that make a log which can be replayed.
type recording struct {
	kinds []driver.Kind
	keep  func(Change)

	mu   sync.Mutex
	live btree.Map[uintptr, *Allocation]
}

// Record calls keep, one call at a time and with a shard's lock held, for each change to memory of the kinds. It
// leaves out empty blocks, and blocks inside others: those of an allocator whose Resource draws on another.
func (d *Device) Record(kinds []driver.Kind, stacks bool, keep func(Change)) (detach func(), err error) {
	r := &recording{kinds: kinds, keep: keep}
	return d.Observe(Observer{Stacks: stacks, See: r.see})
}

func (r *recording) see(c Change) {
	b := c.Allocation
	if b.Size == 0 || !slices.Contains(r.kinds, b.Allocator.Kind()) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch c.Op {
	case Allocated, Found:
		if r.overlaps(b) {
			return
		}
		r.live.Set(b.Addr, b)
	case Freed:
		if kept, _ := r.live.Get(b.Addr); kept != b {
			return
		}
		r.live.Delete(b.Addr)
	case Failed:
	}
	r.keep(c)
}

func (r *recording) overlaps(b *Allocation) (found bool) {
	r.live.Descend(b.Addr+uintptr(b.Size)-1, func(addr uintptr, below *Allocation) bool {
		found = addr+uintptr(below.Size) > b.Addr
		return false
	})
	return found
}

// LogTo records into log until stop is called or the device closes. stop closes log.
func (d *Device) LogTo(log *tracelog.Live, kinds []driver.Kind) (stop func() error, err error) {
	actions := [...]string{Allocated: tracelog.Allocate, Found: tracelog.Allocate, Freed: tracelog.Free, Failed: tracelog.AllocateFailure}
	detach, err := d.Record(kinds, false, func(c Change) {
		b := c.Allocation
		log.Add(tracelog.Row{Action: actions[c.Op], Pointer: uint64(b.Addr), Size: b.Size, Stream: uint64(b.Stream.Handle())})
	})
	if err != nil {
		return nil, errors.Join(err, log.Close())
	}
	finish := func() error {
		detach()
		return log.Close()
	}
	forget := d.OnClose(func() error {
		_ = finish() // The log keeps its error, which is not the device's.
		return nil
	})
	return func() error {
		forget()
		return finish()
	}, nil
}

// traceIfAsked serves the environment variable. Whoever sets it cannot change the program, so notes go to stderr.
func (d *Device) traceIfAsked() error {
	path := os.Getenv(traceVariable)
	if strings.TrimSpace(path) == "" {
		return nil
	}
	file, direct, err := tracelog.Create(path, rankTag())
	if err != nil {
		return fmt.Errorf("%s=%q: cannot record there: %w", traceVariable, path, err)
	}
	if file.Name() != path {
		fmt.Fprintf(os.Stderr, "gpumem: %s: recording %s to %q\n", traceVariable, d.name, file.Name())
	}
	report := func(err error) {
		if err != nil {
			fmt.Fprintf(os.Stderr, "gpumem: %s: the recording of %s has stopped: %q\n", traceVariable, d.name, err)
		}
	}
	d.OnClose(func() error {
		report(file.Close())
		return nil
	})
	_, err = d.LogTo(tracelog.NewLive(file, tracelog.LiveConfig{Direct: direct, Failed: report}), []driver.Kind{driver.GPU})
	d.OnClose(d.RefuseIfHeld) // A Close that is refused must not end the recording.
	return err
}

func (d *Device) RefuseIfHeld() error {
	for _, a := range d.liveAllocators() {
		if err := a.refuseIfHeld(); err != nil {
			return err
		}
	}
	return nil
}

func rankTag() string {
	rank, err := strconv.ParseUint(cmp.Or(os.Getenv("RANK"), os.Getenv("OMPI_COMM_WORLD_RANK")), 10, 31)
	if err != nil {
		return ""
	}
	return fmt.Sprintf("rank%d", rank)
}
