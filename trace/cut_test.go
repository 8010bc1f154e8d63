package trace

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
)

const loggedRun = head +
	"7,10:00:01.000100,allocate,0x7f0000000000,4096,0x55d0\n" +
	"7,10:00:01.000200,allocate,0x7f0000001000,8192,0x55d0\n" +
	"7,10:00:01.000300,allocate failure,(nil),65536,0x66e0\n" +
	"7,10:00:01.000400,free,0x7f0000000000,4096,0\n" +
	"7,10:00:01.000500,free,0x7f0000001000,8192,0x55d0\n"

// checkCut reads file, which holds text, the start of loggedRun in some form.
func checkCut(t *testing.T, file, text string, wantNote bool) {
	t.Helper()
	got, err := Read(strings.NewReader(file))
	if err != nil {
		t.Fatalf("cut after %q: %v", text, err)
	}
	all := mustRead(t, loggedRun).Events
	rows := max(strings.Count(replace(text, "\r\n", "\n", "\r", "\n"), "\n")-1, 0)
	lacksOnlyLineEnd := strings.HasSuffix(text, "0x55d0") || strings.HasSuffix(text, `"`) || text+"\n" == head
	if lacksOnlyLineEnd && len(got.Events) == rows+1 {
		rows, wantNote = rows+1, false
	}
	if !slices.Equal(got.Events, all[:rows]) {
		t.Errorf("cut after %q: got %+v, want the first %d rows", text, got.Events, rows)
	}
	if wantNote && !lacksOnlyLineEnd && !strings.Contains(fmt.Sprint(got.Notes), "cut off") {
		t.Errorf("cut after %q: the notes are %q", text, got.Notes)
	}
}

func TestLogCutAtEveryByte(t *testing.T) {
	quoted := head + mapRows(loggedRun[len(head):], func(c []string) string { return `"` + strings.Join(c, `","`) + `"` })
	for _, log := range []string{loggedRun, replace(loggedRun, "\n", "\r\n"), quoted} {
		for n := 1; n <= len(log); n++ {
			text := log[:n]
			inRow := strings.TrimSpace(text) == text
			checkCut(t, text, text, inRow)
			checkCut(t, gzipped(text), text, inRow)
			if n > 1 { // one letter and a zero are UTF-16
				checkCut(t, text+strings.Repeat("\x00", 4096), text, true)
			}
			wide := inUTF16(binary.LittleEndian, "\ufeff"+text)
			checkCut(t, wide, text, inRow)
			checkCut(t, wide+"0", text, true)
		}
	}
}

func TestGzipCutAtEveryByte(t *testing.T) {
	for _, file := range []string{gzipped(loggedRun), gzipped(loggedRun[:120]) + gzipped(loggedRun[120:])} {
		for n := 2; n < len(file); n++ {
			var text []byte
			r, err := gzip.NewReader(strings.NewReader(file[:n]))
			if err == nil {
				text, _ = io.ReadAll(r)
			}
			if len(text) > 2 { // fewer bytes do not tell the encoding
				checkCut(t, file[:n], string(text), true)
			} else if _, err := Read(strings.NewReader(file[:n])); !strings.Contains(fmt.Sprint(err), "cut short") {
				t.Errorf("%d bytes: got %v", n, err)
			}
		}
	}
}

func TestCutNamesTheLine(t *testing.T) {
	start, _, _ := strings.Cut(loggedRun, "failure")
	got := mustRead(t, start)
	p, _ := newPlan(got)
	if want := "The log is cut off in line 4, which is left out."; !slices.Equal(got.Notes, []string{want}) || p.peakLive != 12288 || p.streams != 1 {
		t.Errorf("got %q, a peak of %d and %d streams", got.Notes, p.peakLive, p.streams)
	}
}

func TestLastLineWithoutAnEnd(t *testing.T) {
	for _, c := range []struct {
		file   string
		events int
		note   string
	}{
		{strings.TrimSpace(loggedRun), 5, ""},
		{loggedRun + "7,10:00:02.000000,allocate,0xa0,8,0x0", 6, `its Stream "0x0"`},
		{loggedRun + "7,,allocate,0xa0,8,0x77", 6, `its Stream "0x77"`},
		{loggedRun + "7,,allocate,0xa0,8,(ni", 5, "cut off in line 7"},
		{loggedRun + head[:len(head)-3], 5, "cut off in line 7"},
		{problem + "b4,0,3,10", 8, `its size "10"`},
		{problem + "b4,0,3,", 6, "cut off in line 5"},
		{problem + "b4,0,3,1.0E", 6, "cut off in line 5"},
		{problem + "b4,-", 6, "cut off in line 5"},
		{"size,lower,upper\n1,10,20\n1,10,2", 2, "cut off in line 3"},
		{"id,start,e", 0, "cut off in line 1"},
		{strings.TrimSuffix(gzipped(problem+"b4,0,3,10"), "\x00"), 6, "cut off in line 5"},
	} {
		got := mustRead(t, c.file)
		if notes := strings.Join(got.Notes, " "); len(got.Events) != c.events || !strings.Contains(notes, c.note) || c.note == "" && notes != "" {
			t.Errorf("%q: got %d events and %q", c.file, len(got.Events), notes)
		}
	}
}

func TestSnapshotCutAtEveryByte(t *testing.T) {
	file := repeatedFailures(3)
	for _, file := range [][]byte{file, []byte(gzipped(string(file)))} {
		for n := 2; n < len(file); n++ {
			if _, err := Read(bytes.NewReader(file[:n])); !strings.Contains(fmt.Sprint(err), "cut short") {
				t.Errorf("%d of %d bytes: got %v", n, len(file), err)
			}
		}
	}
}
