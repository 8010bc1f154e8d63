package trace

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

type (
	list []any
	dict []any  // keys and values
	raw  string // opcodes
)

func pickled(value any) string { return "\x80\x04" + opcodes(value) + "." }

func opcodes(value any) string {
	joined := func(items []any) string {
		var out strings.Builder
		for _, item := range items {
			out.WriteString(opcodes(item))
		}
		return out.String()
	}
	switch v := value.(type) {
	case list:
		return "](" + joined(v) + "e"
	case dict:
		return "}(" + joined(v) + "u"
	case int:
		return "\x8a\x08" + string(binary.LittleEndian.AppendUint64(nil, uint64(v)))
	case string:
		return "\x8c" + string([]byte{byte(len(v))}) + v
	}
	return string(value.(raw))
}

func entry(action string, addr, size int, more ...any) dict {
	return append(dict{"action", action, "addr", addr, "size", size}, more...)
}

func block(addr, size int, state string) dict {
	return dict{"address", addr, "size", 512, "requested_size", size, "state", state}
}

func segment(device int, blocks ...any) dict {
	return dict{"device", device, "address", 0x100, "blocks", list(blocks)}
}

func snapshotOf(segments list, histories ...any) string {
	return pickled(dict{"segments", segments, "device_traces", list(histories)})
}

func summary(t *Trace) string {
	var rows []string
	for _, e := range t.Events {
		rows = append(rows, fmt.Sprintf("%s %x %d", e.Action, e.Pointer, e.Size))
	}
	return strings.Join(rows, ", ")
}

var twoDevices = snapshotOf(list{segment(0, block(0xa, 1, "active_allocated"))}, list{}, list{}, list{entry("alloc", 0xb, 2)})

var snapshots = []struct{ name, file, want, note string }{
	{"empty", snapshotOf(list{}), "", "no history"},
	{"whole run", snapshotOf(list{segment(0, block(0xb, 2, "active_allocated"), block(0xa, 1, "inactive"))}, list{
		entry("segment_alloc", 0xa, 99), entry("alloc", 0xa, 1), entry("free_requested", 0xa, 1), entry("alloc", 0xb, 2),
		entry("free_completed", 0xa, 512), dict{"action", "oom", "size", 7}, dict{"action", "a new one"},
	}), "allocate a 1, allocate b 2, free a 1, allocate failure 0 7", ""},
	{"mid-run", snapshotOf(list{segment(0, block(0xa, 4, "active_allocated"), block(0xc, 3, "active_allocated"))}, list{
		entry("free_requested", 0xa, 1), entry("free_completed", 0xa, 1), entry("alloc", 0xa, 4),
	}), "allocate a 1, allocate c 3, free a 1, allocate a 4", "first: 2, holding 4 B"},
	{"no history", snapshotOf(list{segment(0, block(0xa, 1, "active_pending_free"), block(0xb, 2, "active_awaiting_free"))}, list{}),
		"allocate a 1, allocate b 2", "no history"},
	{"no completions", snapshotOf(list{segment(0, block(0xb, 2, "active_pending_free"))}, list{
		entry("alloc", 0xa, 1), entry("alloc", 0xb, 2), entry("free_requested", 0xa, 1), entry("free_requested", 0xb, 2),
	}), "allocate a 1, allocate b 2, free a 1", ""},
	{"history ends early", snapshotOf(list{segment(0, block(0xa, 5, "active_allocated"))}, list{entry("alloc", 0xa, 1), entry("free", 0xa, 1)}),
		"allocate a 1, free a 1, allocate a 5", ""},
	{"bare segments", pickled(list{segment(1, dict{"size", 16, "state", "inactive"}, dict{"size", 32, "state", "active_allocated"})}),
		"allocate 110 32", "no history"},
	{"two devices", twoDevices, "allocate b 2", "devices [0 2]. This is device 2"},
	{"gzipped", gzipped(twoDevices), "allocate b 2", "device 2"},
}

func TestSnapshots(t *testing.T) {
	for _, c := range snapshots {
		got := mustRead(t, c.file)
		notes := strings.Join(got.Notes, "\n")
		if summary(got) != c.want || got.Format != "pytorch" || !strings.Contains(notes, c.note) || (notes == "") != (c.note == "") {
			t.Errorf("%s: got %s and %q", c.name, summary(got), notes)
		}
	}
}

func TestSnapshotDevice(t *testing.T) {
	if got, err := Read(strings.NewReader(twoDevices), WithSnapshotDevice(0)); err != nil || summary(got) != "allocate a 1" {
		t.Errorf("got %+v, %v", got, err)
	}
	for file, want := range map[string]string{twoDevices: "it has devices [0 2]", sample: "not a PyTorch snapshot"} {
		if _, err := Read(strings.NewReader(file), WithSnapshotDevice(1)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSnapshotFromPython(t *testing.T) {
	const dump = `
import pickle, sys
frames = [{"name": "f", "filename": "é.py", "line": 7}, {"name": "main", "filename": "m.py", "line": 70000}]
def event(action, i):
    return dict(action=action, addr=2**47 + i, size=2**33, stream=2**64 - 1, time_us=86400 * 10**6 + 5, frames=frames if i % 2 else frames[:])
history = [event(action, i) for i in range(1500) for action in ("alloc", "free_requested", "free_completed")]
pickle.dump(dict(segments=[], device_traces=[history], other=[None, True, 1.5, (1, 2), 2**70]), sys.stdout.buffer, int(sys.argv[1]))`
	python := testdev.Python(t)
	for protocol := range 6 {
		file, err := exec.CommandContext(t.Context(), python, "-c", dump, fmt.Sprint(protocol)).Output()
		if err != nil {
			t.Fatal(err)
		}
		got, err := Read(bytes.NewReader(file))
		if protocol < 2 && strings.Contains(fmt.Sprint(err), "protocol 2 or later") {
			continue
		} else if err != nil || len(got.Events) != 3000 {
			t.Fatalf("protocol %d: %v", protocol, err)
		}
		stack := got.Events[0].Stack
		want := Event{Action: Allocate, Pointer: 1<<47 + 1499, Size: 1 << 33, Stream: 1<<64 - 1, Time: 5 * time.Microsecond, Stack: stack}
		if got.Events[2998] != want || !slices.Equal(stack.Frames, []Frame{{Function: "f", File: "é.py", Line: 7}, {Function: "main", File: "m.py", Line: 70000}}) {
			t.Errorf("protocol %d: got %+v with %+v", protocol, got.Events[2998], stack)
		}
	}
}

func TestMalformedSnapshots(t *testing.T) {
	history := func(entries ...any) string { return snapshotOf(list{}, list(entries)) }
	var manyDevices list
	for range 300 {
		manyDevices = append(manyDevices, list{0})
	}
	damaged := []byte(gzipped(twoDevices))
	damaged[len(damaged)-6]++
	most := defaultLimits
	most.frames = 3
	for _, c := range []struct{ file, want string }{
		{pickled(dict{"weights", 1}), "not a PyTorch memory snapshot"},
		{pickled(dict{"segments", raw("cos\nsystem\n")}), "only plain data"},
		{twoDevices[:40], "cut short"},
		{twoDevices + twoDevices, "more after the end"},
		{string(damaged), "gzip data"},
		{history(5), "device_traces[0][0]: it is not a dictionary"},
		{history(entry("alloc", 1, 1), dict{"action", "alloc", "size", 1}), `device_traces[0][1]: "addr" is missing`},
		{history(entry("alloc", 1, -1)), `"size" is negative`},
		{history(entry("alloc", 1, 1), entry("alloc", 1, 1)), "[1]: 0x1 is allocated again"},
		{history(entry("free", 1, 1), entry("free", 1, 1)), "[1]: 0x1 is freed twice"},
		{history(entry("alloc", 1, 1, "frames", list{0, 0, 0, 0})), "limit of 3 frames"},
		{snapshotOf(list{}, 5), "device_traces[0] is not a list"},
		{snapshotOf(list{}, manyDevices...), "limit of 256 devices"},
		{snapshotOf(list{segment(0, block(1, 1, "\x1b"))}), `segments[0].blocks[0]: state "\x1b"`},
		{snapshotOf(list{dict{"address", 1}}), `"blocks" is missing`},
		{snapshotOf(list{segment(0, block(1, 1, "inactive")), raw("\x94h\x00")}), "same blocks as an earlier segment"},
	} {
		if _, err := read(strings.NewReader(c.file), most); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

// Written out, this would be 100^25 values.
func TestSharingIsNotExpanded(t *testing.T) {
	laughs := raw("]\x94")
	for level := range 25 {
		laughs += raw("(" + strings.Repeat("h"+string([]byte{byte(level)}), 100) + "l\x94")
	}
	file := pickled(dict{"other", list{laughs}, "device_traces", list{list{entry("alloc", 1, 1, "frames", raw("h\x19"))}}})
	if got := mustRead(t, file); len(got.Events[0].Stack.Frames) != 100 {
		t.Errorf("got %+v", got.Events[0].Stack)
	}
}

func FuzzReadSnapshot(f *testing.F) {
	for _, c := range snapshots {
		f.Add([]byte(c.file))
	}
	f.Add([]byte(snapshotOf(list{}, list{entry("alloc", 1, 1, "time_us", 5, "frames", list{dict{"name", "f", "line", 1}})})))
	f.Fuzz(readsAndWritesBack)
}
