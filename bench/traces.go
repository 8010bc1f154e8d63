package main

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/trace"
)

func init() { register("traces", benchTraces, torchDefault, torchExpandable, driverAsync) }

//go:embed traces/*.csv.gz
var builtinTraces embed.FS

type namedTrace struct {
	name     string
	log      *trace.Trace
	workload *workload
	peakLive int
}

func benchTraces(b *bench) error {
	for _, t := range b.loadTraces() {
		ours, plain := b.replayBeside(b.peers[torchDefault], t.workload)
		expandable := b.peers[torchExpandable].replay(t.workload, b.Runs)
		async := b.peers[driverAsync].replay(t.workload, b.Runs)

		speed, memory := t.name+", warm", t.name+", peak reserved"
		b.add(faster(speed, 6, ours.time, plain.time))
		b.add(faster(speed, 0, ours.time, expandable.time))
		b.add(faster(speed, 0, ours.time, async.time))
		b.add(within(memory, 1.01, ours.peakReserved, expandable.peakReserved))
		b.add(within(memory, 0, ours.peakReserved, plain.peakReserved))
		b.add(within(memory, 0, ours.peakReserved, async.peakReserved))
		b.add(within(memory, 0, ours.peakReserved, mebibytes("peak live", t.peakLive)))
	}
	return nil
}

// loadTraces reads the traces once. One that cannot be read gets a row that says why.
func (b *bench) loadTraces() []namedTrace {
	if b.traces != nil {
		return b.traces
	}
	b.traces = []namedTrace{}
	if b.BuiltinTraces {
		b.loadMatches(builtinTraces, "traces/*")
	}
	for _, path := range b.Traces {
		if info, err := os.Stat(path); err != nil || !info.IsDir() {
			log, err := trace.ReadFile(path)
			b.keepTrace(path, log, err)
		} else if b.loadMatches(os.DirFS(path), "*.csv")+b.loadMatches(os.DirFS(path), "*.csv.gz") == 0 {
			b.keepTrace(path, nil, fmt.Errorf("%s holds no .csv or .csv.gz file", path))
		}
	}
	return b.traces
}

func (b *bench) loadMatches(folder fs.FS, pattern string) (found int) {
	paths, _ := fs.Glob(folder, pattern) // it fails only on a malformed pattern
	for _, path := range paths {
		var log *trace.Trace
		file, err := folder.Open(path)
		if err == nil {
			log, err = trace.Read(file)
			file.Close()
		}
		b.keepTrace(path, log, err)
	}
	return len(paths)
}

func (b *bench) keepTrace(path string, log *trace.Trace, err error) {
	t := namedTrace{name: strings.TrimSuffix(strings.TrimSuffix(filepath.Base(path), ".gz"), ".csv"), log: log}
	if err == nil {
		if t.workload, t.peakLive = traceWorkload(log); t.peakLive == 0 {
			err = errors.New("it allocates nothing")
		}
	}
	if err != nil {
		b.add(newRow(t.name, failed("reading "+t.name, err), nil))
		return
	}
	b.traces = append(b.traces, t)
}

// traceWorkload turns pointers and streams into indexes. A block is freed on the stream that allocated it, which is
// all that PyTorch's allocator offers. Empty blocks and frees of unknown ones are left out.
func traceWorkload(log *trace.Trace) (w *workload, peakLive int) {
	w = &workload{unit: "ns/event"}
	blocks, streams := map[uint64]op{}, map[uint64]uint32{}
	var idleSlots []uint32
	live := 0
	for _, e := range log.Events {
		block, known := blocks[e.Pointer]
		switch {
		case e.Action == trace.Allocate && e.Size > 0:
			if _, ok := streams[e.Stream]; !ok {
				streams[e.Stream] = uint32(len(streams))
			}
			if len(idleSlots) == 0 {
				idleSlots = append(idleSlots, uint32(len(blocks)))
			}
			last := len(idleSlots) - 1
			block, idleSlots = op{int64(e.Size), idleSlots[last], streams[e.Stream]}, idleSlots[:last]
			blocks[e.Pointer] = block
			live += e.Size
			peakLive, w.slots = max(peakLive, live), max(w.slots, len(blocks))
			w.timed = append(w.timed, block)
		case e.Action == trace.Free && known:
			delete(blocks, e.Pointer)
			idleSlots = append(idleSlots, block.Slot)
			live -= int(block.Size)
			w.timed = append(w.timed, op{free, block.Slot, block.Stream})
		}
	}
	for _, pointer := range slices.Sorted(maps.Keys(blocks)) {
		w.teardown = append(w.teardown, op{free, blocks[pointer].Slot, blocks[pointer].Stream})
	}
	w.streams, w.steps = len(streams), len(w.timed)
	return w, peakLive
}

// replayBeside takes three turns with a peer and keeps the one with the median ratio. A trace lasts milliseconds, and
// on a shared machine the processor's pace can change by half between one side's turn and the other's.
func (b *bench) replayBeside(other *peer, w *workload) (ours, theirs result) {
	var turns [3][2]result
	for i := range turns {
		turns[i] = [2]result{b.replay(w), other.replay(w, b.Runs)}
	}
	middle := medianByRatio(turns[:], func(r result) float64 { return r.time.Value })
	return middle[0], middle[1]
}
