package trace

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// repeatedFailures is a snapshot whose history is one refused request, n times.
func repeatedFailures(n int) []byte {
	return []byte("\x80\x04}\x8c\x0ddevice_traces]](}\x94(\x8c\x06action\x8c\x03oom\x8c\x04sizeK\x08u" + strings.Repeat("h\x00", n-1) + "eas.")
}

func TestPackingKeepsEveryEventInFewBytes(t *testing.T) {
	const path = "../bench/traces/resnet_train.csv.gz"
	want, err := ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	got, err := ReadFile(path, WithPacking())
	if err != nil || got.Events != nil || got.Len() != len(want.Events) || want.Len() != got.Len() {
		t.Fatalf("got %d events, %v", got.Len(), err)
	}
	for i, e := range want.Events {
		if got.Event(i) != e {
			t.Fatalf("event %d is %+v, want %+v", i, got.Event(i), e)
		}
	}
	if got.Event(-1) != (Event{}) || got.Event(got.Len()) != (Event{}) {
		t.Error("there are events outside the trace")
	}
	if each := (got.packed.rows.Bytes() + got.plan.steps.Bytes()) / got.Len(); each > 14 {
		t.Errorf("an event and its step take %d bytes", each)
	}
	var plain, packed strings.Builder
	if Write(&plain, want) != nil || Write(&packed, got) != nil || plain.String() != packed.String() {
		t.Error("the packed trace is written differently")
	}
}

func TestOversizeFileIsRefusedUnparsed(t *testing.T) {
	most := defaultLimits
	most.lines = 100
	atLimit := head + strings.Repeat("1,,allocate failure,0,8,0\r\n", 99)
	past := replace(atLimit, "failure", "mistake") + "\n" // parsing would stop at line 2
	for _, form := range []func(string) string{strings.Clone, gzipped} {
		if got, err := read(strings.NewReader(form(atLimit)), most); err != nil || got.Len() != 99 {
			t.Errorf("at the limit: got %d events, %v", got.Len(), err)
		}
		if _, err := read(strings.NewReader(form(past)), most); !strings.Contains(fmt.Sprint(err), "line 101: the log is longer") {
			t.Errorf("past the limit: got %v", err)
		}
	}
	rest := bytes.NewReader([]byte(past + atLimit))
	_, _ = rest.Seek(int64(len(past)), io.SeekStart)
	if got, err := read(rest, most); err != nil || got.Len() != 99 {
		t.Errorf("from the middle of a file: got %d events, %v", got.Len(), err)
	}
}

func TestEdgesMergeInOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	sorter := edgeSorter{perRun: 1500}
	var want []edge
	for line := range 10_000 {
		e := edge{random.IntN(200) - 100, random.Int(), line, Allocate + Action(random.IntN(2))}
		sorter.add(e)
		want = append(want, e)
	}
	slices.SortFunc(want, compareEdges)
	if !slices.Equal(slices.Collect(sorter.drain), want) {
		t.Error("the edges are out of order")
	}
}

func TestFirstFaultIsTheOneReported(t *testing.T) {
	row := func(action, pointer string) string { return "1,," + action + "," + pointer + ",8,0\n" }
	for log, want := range map[string]string{
		row("free", "a") + row("free", "a"): "line 3: 0xa is freed again after its free at line 2",
		row("allocate", "a") + row("free", "a") + row("free", "b") + row("free", "a") + row("allocate", "0"): "line 5: 0xa is freed again after its free at line 3",
		row("free", "a") + row("allocate", "a") + row("free", "a") + row("allocate", "0"):                    "line 5: 8 bytes are allocated at a nil pointer",
	} {
		if _, err := Read(strings.NewReader(head + log)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
