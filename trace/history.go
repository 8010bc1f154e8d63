package trace

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/pickle"
)

// A historyReader turns one device of a snapshot into events.
type historyReader struct {
	*snapshot
	events  packedEvents
	earlier packedEvents   // allocations from before the history
	sizes   map[uint64]int // of the block at each address seen so far, or the constant freed

	// A block counts until its free completes, as in PyTorch's viewer. Where completions were not recorded, it counts
	// until its free is requested, unless it is still pending at the end.
	hasCompletions bool
	pending        map[uint64]bool
}

const freed = -1

func (s *snapshot) readDevice(t *Trace, device int) error {
	entries := s.history(device)
	h := historyReader{snapshot: s, sizes: map[uint64]int{}, pending: map[uint64]bool{}}
	h.hasCompletions = slices.ContainsFunc(entries, func(e pickle.Value) bool { return s.Text(s.Get(e, "action")) == "free_completed" })
	for _, block := range s.blocks[device] {
		h.pending[block.address] = block.pending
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
	t.packed = new(packedEvents)
	h.earlier.drain(t.packed.add)
	h.events.drain(t.packed.add)
	return nil
}

func (h *historyReader) add(entry pickle.Value) error {
	f := fields{Data: h.Data, dict: entry}
	switch action := f.text("action"); action {
	case "alloc":
		e := readEntry(&f, Allocate)
		e.Stack = h.stacks.lookUp(h.Get(entry, "frames"))
		if size := h.sizes[e.Pointer]; size > 0 {
			f.fail("%#x is allocated again while it is live; were frees left out of the recording?", e.Pointer)
		}
		h.sizes[e.Pointer] = e.Size
		h.events.add(e)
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
		e := readEntry(&f, AllocateFailure)
		e.Stack = h.stacks.lookUp(h.Get(entry, "frames"))
		h.events.add(e)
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
	switch size, seen := h.sizes[e.Pointer]; {
	case e.Pointer == 0:
		return
	case !seen:
		h.earlier.add(Event{Action: Allocate, Pointer: e.Pointer, Size: e.Size, Stream: e.Stream})
	case size == freed:
		f.fail("%#x is freed twice; were allocations left out of the recording?", e.Pointer)
	default:
		e.Size = size // some versions of PyTorch round it at the free
	}
	h.sizes[e.Pointer] = freed
	h.events.add(e)
}

// addLiveAtEnd adds an allocation for a block that was live when the snapshot was taken, if the history has none.
func (h *historyReader) addLiveAtEnd(block activeBlock) {
	e := Event{Action: Allocate, Pointer: block.address, Size: block.size, Stream: block.stream, Stack: h.stacks.lookUp(block.frames)}
	switch size, seen := h.sizes[block.address]; {
	case !seen:
		h.earlier.add(e)
	case size == freed && !block.pending: // it came after the history's end
		h.events.add(e)
	}
}
