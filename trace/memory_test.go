package trace_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/trace"
)

func liveHeap() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// allocations is a log of small blocks that are never freed, dealt to the streams in turn.
func allocations(blocks, streams int) *trace.Trace {
	var log strings.Builder
	log.WriteString("Action,Pointer,Size,Stream\n")
	for i := range blocks {
		fmt.Fprintf(&log, "allocate,%x,256,%x\n", 256*(i+1), i%streams)
	}
	return must.Get(trace.Read(strings.NewReader(log.String()), trace.WithPacking()))
}

// heapOfReplay is how much the Go heap has grown by the last event.
func heapOfReplay(t *testing.T, log *trace.Trace, config trace.ReplayConfig) (grown int) {
	t.Helper()
	dev := must.Get(gpumem.Open("host"))
	defer dev.Close()
	before := liveHeap()
	config.WarmPasses, config.Watch = -1, func(event int, _ *gpumem.Allocator) {
		if event == log.Len()-1 {
			grown = liveHeap() - before
		}
	}
	must.Get(trace.Replay(t.Context(), dev, log, config))
	return grown
}

func TestMemoryOfALiveBlock(t *testing.T) {
	const blocks = 50_000
	few, many := allocations(blocks, 1), allocations(2*blocks, 1)
	for verify, most := range map[bool]int{false: 190, true: 200} {
		config := trace.ReplayConfig{Verify: verify}
		if each := (heapOfReplay(t, many, config) - heapOfReplay(t, few, config)) / blocks; each < 32 || each > most {
			t.Errorf("verifying %t: a live block takes %d bytes", verify, each)
		}
	}
}

func TestMemoryOfAStream(t *testing.T) {
	const streams = 1000
	one, many := heapOfReplay(t, allocations(streams, 1), trace.ReplayConfig{}), allocations(streams, streams)
	if each := (heapOfReplay(t, many, trace.ReplayConfig{}) - one) / streams; each <= 0 || each > 32<<10 {
		t.Errorf("a stream takes %d bytes", each)
	}
	if each := (heapOfReplay(t, many, trace.ReplayConfig{MaxStreams: 1}) - one) / streams; each > 64 {
		t.Errorf("a stream past MaxStreams takes %d bytes", each)
	}
}

func TestStreamsPastTheBoundAreDealtInTurn(t *testing.T) {
	testdev.NeedLinux(t, "pools of pages")
	held := map[uintptr]int{}
	watch := func(event int, allocator *gpumem.Allocator) {
		if event != 6 {
			return
		}
		for _, segment := range must.Get(allocator.Segments()) {
			if segment.State == gpumem.SegmentInUse {
				held[segment.Stream]++
			}
		}
	}
	result := must.Get(trace.Replay(t.Context(), testdev.Open(t), allocations(7, 7), trace.ReplayConfig{MaxStreams: 3, Verify: true, Watch: watch}))
	if got := slices.Sorted(maps.Values(held)); result.Streams != 7 || !slices.Equal(got, []int{2, 2, 3}) {
		t.Errorf("%d streams put their blocks on the replay's as %v", result.Streams, got)
	}
}

// A heapAtEOF measures the heap when a snapshot has just been decoded.
type heapAtEOF struct {
	*bytes.Reader
	heap int
}

func (h *heapAtEOF) Read(p []byte) (int, error) {
	if h.Len() == 0 {
		h.heap = liveHeap()
	}
	return h.Reader.Read(p)
}

// longSnapshot is as Python pickles one: every entry has a dictionary and a list of its own, and they share 100 frames.
func longSnapshot(entries, stacks, depth int) []byte {
	file := []byte("\x80\x04}(\x8c\x01x(")
	for line := range byte(100) {
		file = append(file, "}\x94\x8c\x04lineK"+string([]byte{line})+"s"...)
	}
	file = append(file, "l\x8c\x0ddevice_traces]]"...)
	for i := range entries {
		file = append(file, "}\x94(\x8c\x06action\x8c\x05alloc\x8c\x04sizeK\x08\x8c\x06streamK\x00\x8c\x04addr\x8a\x08"...)
		file = binary.LittleEndian.AppendUint64(file, uint64(1<<46+512*i))
		file = binary.LittleEndian.AppendUint64(append(file, "\x8c\x07time_us\x8a\x08"...), uint64(1<<50+3*i))
		file = append(file, "\x8c\x06frames]\x94("...)
		random := rand.NewPCG(uint64(i%stacks), 0)
		for range depth {
			file = append(file, 'h', byte(random.Uint64()%100))
		}
		file = append(file, "eua"...)
	}
	return append(file, "au."...)
}

func TestMemoryOfADecodedEntry(t *testing.T) {
	const entries = 100_000
	file := &heapAtEOF{Reader: bytes.NewReader(longSnapshot(entries, 10, 25))}
	before := liveHeap()
	log := must.Get(trace.Read(struct{ io.Reader }{file}, trace.WithPacking()))
	if each := (file.heap - before) / entries; log.Len() != entries || each <= 0 || each > 44 {
		t.Errorf("each of %d entries takes %d bytes", log.Len(), each)
	}
}

func TestPackedStacksAreSmallAndKeepTheirAddresses(t *testing.T) {
	const stacks, depth = 10_000, 50
	file := longSnapshot(2*stacks, stacks, depth)
	before := liveHeap()
	log := must.Get(trace.Read(bytes.NewReader(file), trace.WithPacking()))
	first := log.Event(0).Stack
	for i := range log.Len() {
		if got := len(log.Event(i).Stack.Frames); got != depth {
			t.Fatalf("event %d has %d frames", i, got)
		}
	}
	if each := (liveHeap() - before) / (stacks * depth); each > 3 {
		t.Errorf("a frame takes %d bytes", each)
	}
	if log.Event(stacks).Stack != first || log.Event(1).Stack == first {
		t.Error("equal stacks differ, or different ones are equal")
	}
	for i, e := range must.Get(trace.Read(bytes.NewReader(file))).Events {
		if !slices.Equal(log.Event(i).Stack.Frames, e.Stack.Frames) {
			t.Fatalf("event %d has other frames when it is packed", i)
		}
	}
}
