package trace

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/inttable"
	"github.com/gpumem/gpumem/internal/format/pickle"
)

// A historyReader turns one device of a snapshot into events.
type historyReader struct {
	*snapshot
	events  packedEvents
	earlier packedEvents // allocations from before the history

	addresses  inttable.Numbering // those seen so far
	lastEvents []uint32           // by the number of the address, as indexes in events

	// A block counts until its free completes, as in PyTorch's viewer. Where completions were not recorded, it counts
	// until its free is requested, unless it is still pending at the end.
	hasCompletions bool
	pending        map[uint64]bool
}

const freed = -1

// sizeAt gives the size of the last block at an address, or the constant freed.
func (h *historyReader) sizeAt(address uint64) (size int, seen bool) {
	number, seen := h.addresses.Find(address)
	if !seen {
		return 0, false
	}
	if last := h.events.at(int(h.lastEvents[number])); last.Action == Allocate {
		return last.Size, true
	}
	return freed, true
}

// record adds an allocation or a free that sizeAt must know of.
func (h *historyReader) record(e Event, stack stackID) {
	number, isNew := h.addresses.Add(e.Pointer)
	if isNew {
		h.lastEvents = append(h.lastEvents, 0)
	}
	h.lastEvents[number] = uint32(h.events.rows.Len())
	h.events.add(e, stack)
}

func (s *snapshot) readDevice(t *Trace, device int) error {
	entries := s.history(device)
	h := historyReader{snapshot: s, pending: map[uint64]bool{}}
	h.hasCompletions = slices.ContainsFunc(entries, func(e pickle.Value) bool { return s.Text(s.Get(e, "action")) == "free_completed" })
	for _, block := range s.blocks[device] {
		if delete(h.pending, block.address); block.pending {
			h.pending[block.address] = true
		}
	}
	for i, entry := range entries {
		if err := h.add(entry); err != nil {
			return fmt.Errorf("device_traces[%d][%d]: %w", device, i, err)
		}
	}
	for _, block := range s.blocks[device] {
		h.addLiveAtEnd(block)
	}
	bytes := 0
	for i := range h.earlier.rows.Len() {
		bytes += h.earlier.size(i)
	}
	switch {
	case len(entries) == 0:
		t.notef("The snapshot has no history, so the trace only allocates the blocks that were live. " +
			"Call torch.cuda.memory._record_memory_history() to record one.")
	case h.earlier.rows.Len() > 0:
		t.notef("The history starts in mid-run. Blocks that were live by then are allocated first: %d, holding %s.",
			h.earlier.rows.Len(), bytesize.Format(bytes))
	}
	t.packed = &packedEvents{stacks: s.stacks.packed}
	h.earlier.drain(t.packed.add)
	h.events.drain(t.packed.add)
	return nil
}

func (h *historyReader) add(entry pickle.Value) error {
	f := fields{Data: h.Data, dict: entry}
	switch action := f.text("action"); action {
	case "alloc":
		e := readEntry(&f, Allocate)
		if size, _ := h.sizeAt(e.Pointer); size > 0 {
			f.fail("%#x is allocated again while it is live; were frees left out of the recording?", e.Pointer)
		}
		h.record(e, h.stacks.lookUp(h.Get(entry, "frames")))
	case "free_completed", "free":
		h.free(&f, readEntry(&f, Free))
	case "free_requested":
		if h.hasCompletions {
			break
		}
		if e := readEntry(&f, Free); !h.pending[e.Pointer] {
			h.free(&f, e)
		}
	case "oom":
		h.events.add(readEntry(&f, AllocateFailure), h.stacks.lookUp(h.Get(entry, "frames")))
	} // the other actions, such as segment_alloc and snapshot, change no block
	return f.err
}

func readEntry(f *fields, action Action) Event {
	const microsecondsPerDay = uint64(24 * time.Hour / time.Microsecond)
	e := Event{Action: action, Size: f.size("size"), Stream: f.optional("stream")}
	if action != AllocateFailure {
		e.Pointer = f.number("addr")
	}
	if micros, ok := f.Int(f.Get(f.dict, "time_us")); ok {
		e.Time = time.Duration(micros%microsecondsPerDay) * time.Microsecond
	}
	return e
}

func (h *historyReader) free(f *fields, e Event) {
	switch size, seen := h.sizeAt(e.Pointer); {
	case e.Pointer == 0:
		return
	case !seen:
		h.earlier.add(Event{Action: Allocate, Pointer: e.Pointer, Size: e.Size, Stream: e.Stream}, 0)
	case size == freed:
		f.fail("%#x is freed twice; were allocations left out of the recording?", e.Pointer)
	default:
		e.Size = size // some versions of PyTorch round it at the free
	}
	h.record(e, 0)
}

// addLiveAtEnd adds an allocation for a block that was live when the snapshot was taken, if the history has none.
func (h *historyReader) addLiveAtEnd(block activeBlock) {
	e := Event{Action: Allocate, Pointer: block.address, Size: block.size, Stream: block.stream}
	stack := h.stacks.lookUp(block.frames)
	switch size, seen := h.sizeAt(block.address); {
	case !seen:
		h.earlier.add(e, stack)
	case size == freed && !block.pending: // it came after the history's end
		h.events.add(e, stack)
	}
}
