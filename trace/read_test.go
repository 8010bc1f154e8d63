package trace

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"
	"unicode/utf16"
)

const (
	head   = "Thread,Time,Action,Pointer,Size,Stream\n"
	sample = head +
		"7,13:04:05.000250,allocate,0xa000,1048576,0x0\n" +
		"8,13:04:06.000000,allocate failure,(nil),64000,0x55d0\n" +
		"8,13:04:07.000000,free,0xa000,1048576,0x55d0\n"
	sampleStart = 13*time.Hour + 4*time.Minute + 5*time.Second
)

var sampleEvents = []Event{
	{Action: Allocate, Pointer: 0xa000, Size: 1 << 20, Thread: 7, Time: sampleStart + 250*time.Microsecond},
	{Action: AllocateFailure, Size: 64000, Stream: 0x55d0, Thread: 8, Time: sampleStart + time.Second},
	{Action: Free, Pointer: 0xa000, Size: 1 << 20, Stream: 0x55d0, Thread: 8, Time: sampleStart + 2*time.Second},
}

func mustRead(t *testing.T, log string) *Trace {
	t.Helper()
	trace, err := Read(strings.NewReader(log))
	if err != nil {
		t.Fatal(err)
	}
	return trace
}

func withoutLines(t *Trace) []Event {
	events := slices.Clone(t.Events)
	for i := range events {
		events[i].Line = 0
	}
	return events
}

func replace(text string, pairs ...string) string { return strings.NewReplacer(pairs...).Replace(text) }

func gzipped(text string) string {
	var out strings.Builder
	w := gzip.NewWriter(&out)
	_, _ = io.WriteString(w, text)
	w.Close()
	return out.String()
}

func inUTF16(order binary.AppendByteOrder, text string) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		out = order.AppendUint16(out, unit)
	}
	return string(out)
}

func mapRows(text string, change func(cells []string) string) string {
	var out strings.Builder
	for line := range strings.Lines(text) {
		out.WriteString(change(strings.Split(strings.TrimSpace(line), ",")) + "\n")
	}
	return out.String()
}

var resaved = map[string]string{
	"original":          sample,
	"gzip":              gzipped(sample),
	"gzip in parts":     gzipped(sample[:50]) + gzipped(sample[50:]),
	"CRLF":              replace(sample, "\n", "\r\n"),
	"CR":                replace(sample, "\n", "\r"),
	"no last line end":  strings.TrimSpace(sample),
	"Ctrl-Z":            sample + "\x1a",
	"BOM":               "\ufeff" + sample,
	"Unicode text":      inUTF16(binary.LittleEndian, "\ufeff"+replace(sample, ",", "\t", "\n", "\r\n")),
	"gzipped UTF-16BE":  gzipped(inUTF16(binary.BigEndian, "\ufeff"+sample)),
	"UTF-16, no BOM":    inUTF16(binary.LittleEndian, sample),
	"upper case":        strings.ToUpper(sample),
	"spaces":            replace(sample, ",", " , "),
	"blank rows":        replace("\n"+sample, "\n", "\n\n  \n,,,,,\n"),
	"sep line":          "sep=~\n" + replace(sample, ",", "~"),
	"titles":            "Size of the 5\" run, caf\xe9\nTime,today\n\n" + sample,
	"joined logs":       replace(sample, "\n8", "\n\ufeff"+head+"8"),
	"quotes":            mapRows(sample, func(c []string) string { return `"` + strings.Join(c, `", "`) + `"` }),
	"reversed columns":  mapRows(sample, func(c []string) string { slices.Reverse(c); return strings.Join(c, "|") }),
	"unnamed column":    mapRows(sample, func(c []string) string { return "\t" + strings.Join(c, "\t") + "\t" }),
	"note of two lines": replace(sample, "Stream", "Stream,Note", "0x0", "0x0,\"a,\n\nb\""),
	"bare addresses":    replace(sample, "0x", "0000"),
	"English numbers":   replace(sample, "1048576", `"1,048,576.00"`, "64000", `"64,000"`),
	"German numbers":    replace(sample, ",", ";", ".", ",", "1048576", "1.048.576", "64000", "64.000"),
	"French numbers":    replace(sample, ",", ";", "1048576", "1\u202f048\u202f576", "64000", "64\u00a0000,0"),
	"Indian numbers":    replace(sample, "1048576", `"10,48,576"`),
	"floats":            replace(sample, "1048576", "1.048576E+06", "64000", "64000.0"),
}

func TestResavedLogsReadTheSame(t *testing.T) {
	for name, log := range resaved {
		for _, r := range []io.Reader{strings.NewReader(log), iotest.OneByteReader(strings.NewReader(log))} {
			if got, err := Read(r); err != nil || !slices.Equal(withoutLines(got), sampleEvents) {
				t.Errorf("%s: got %+v, %v", name, got, err)
			}
		}
	}
}

func TestThreadAndTimeAreOptional(t *testing.T) {
	want := []Event{{Action: Allocate, Pointer: 0xa0, Size: 5, Line: 2}}
	for _, log := range []string{head + "1.40E+14,04:05.3,allocate,0xa0,5,0", "action,pointer,size,stream\nallocate,0xa0,5,0"} {
		if got := mustRead(t, log).Events; !slices.Equal(got, want) {
			t.Errorf("%q gave %+v", log, got)
		}
	}
}

func TestMalformedLogsNameTheLine(t *testing.T) {
	size := func(text string) string { return head + "1,,allocate,0xa," + text + ",0\n" }
	for _, c := range []struct {
		log  string
		line int
		want string
	}{
		{"", 1, "empty"},
		{"\n\x1b[31mhello\n", 2, `found "\x1b[31mhello" where`},
		{sample[len(head):], 1, "has the header Thread,"},
		{"title\n" + replace(sample, "Stream", "Strem"), 2, "no Stream column"},
		{replace(sample, "Time", "size"), 1, "more than one Size"},
		{strings.Repeat("title\n", 200) + sample, 1, "header"},
		{sample + "\r\n\r\n1,,realloc,0xb,1,0", 7, `Action "realloc" is not`},
		{"title\n\n" + sample + "1,,free,0xb,1\n", 7, "6 fields, but this row has 5"},
		{sample + "1,,free,0xzz,1,0", 5, `Pointer "0xzz"`},
		{sample + "1,,free,1.4E+14,1,0", 5, `Pointer "1.4E+14"`},
		{sample + "1,,free,0xb,1,main", 5, `Stream "main"`},
		{sample + "1,,\"free,0xb,1,0\n1,,free,0xc,1,0\n", 5, "quote"},
		{size(""), 2, "Size is empty"},
		{size("-5"), 2, "negative"},
		{size("1.5"), 2, "not a whole number"},
		{size("1.25E+01"), 2, "not a whole number"},
		{size("1.2E+09"), 2, "lost its last digits"},
		{size("64.000"), 2, "could mean 64 or 64000"},
		{size("1,048,576"), 2, "this row has 8"},
		{size("9223372036854775808"), 2, "too large"},
		{size("9223372036854775807") + "1,,allocate,0xb,1,0", 3, "past 8 EiB"},
		{size("8") + "1,,allocate,0xa,8,0", 3, "block from line 2 is live"},
		{size("8") + "1,,free,0xa,9,0", 3, "size 9, but line 2 allocated it with size 8"},
		{sample + "1,,free,0xa000,1048576,0\n", 5, "freed again after its free at line 4"},
		{sample + "1,,allocate,(nil),8,0\n", 5, "nil pointer"},
	} {
		_, err := Read(strings.NewReader(c.log))
		if fault, ok := errors.AsType[*ParseError](err); !ok || fault.Line != c.line || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.200q: got %v, want line %d and %q", c.log, err, c.line, c.want)
		}
	}
}

// endless repeats its text for ever.
type endless string

func (e endless) Read(p []byte) (int, error) { return copy(p, e), nil }

func TestUnreadableInput(t *testing.T) {
	most := limits{rowBytes: 100, lines: 1000, unpacked: 1 << 20}
	whole := gzipped(sample)
	for _, c := range []struct {
		start string
		rest  io.Reader
		want  string
	}{
		{"", endless("x"), "line 1: the row is longer than the limit of 100 B"},
		{sample + `"`, endless("\n"), "line 5: the row is longer"},
		{sample, endless("\n"), "limit of 1000 lines"},
		{gzipped(inUTF16(binary.BigEndian, sample)), endless("junk"), "gzip data"},
		{sample[:60], iotest.ErrReader(errors.New("disk on fire")), "disk on fire"},
		{whole[:len(whole)-8] + "checksum", &bytes.Buffer{}, "damaged"},
		{whole[:5], &bytes.Buffer{}, "cut short"},
		{"PK\x03\x04", &bytes.Buffer{}, "save the sheet as CSV"},
	} {
		if _, err := read(io.MultiReader(strings.NewReader(c.start), c.rest), most); !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%.50q: got %v, want %q", c.start, err, c.want)
		}
	}
	most.lines = 1 << 30
	bomb := gzipped(head + strings.Repeat(",,,,,\n", 1<<18))
	if _, err := read(strings.NewReader(bomb), most); !strings.Contains(fmt.Sprint(err), "limit of 1.0 MiB unpacked") {
		t.Errorf("got %v", err)
	}
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, io.ErrShortWrite }

func TestWrite(t *testing.T) {
	var out strings.Builder
	if _, err := Read(nil); err == nil || Write(nil, new(Trace)) == nil {
		t.Error("a nil reader or writer was taken")
	}
	if err := Write(&out, &Trace{Events: sampleEvents}); err != nil || out.String() != sample {
		t.Errorf("wrote %q, %v", out.String(), err)
	}
	if err := Write(fullDisk{}, &Trace{Events: sampleEvents}); !errors.Is(err, io.ErrShortWrite) {
		t.Errorf("a failed write gave %v", err)
	}
	for want, bad := range map[string]*Trace{
		"is nil":                         nil,
		"Events[0]: Action(0)":           {Events: []Event{{}}},
		"Events[0]: size -1 is negative": {Events: []Event{{Action: Free, Size: -1}}},
	} {
		if err := Write(fullDisk{}, bad); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzRead(f *testing.F) {
	for _, log := range resaved {
		f.Add([]byte(log))
	}
	f.Fuzz(readsAndWritesBack)
}

func readsAndWritesBack(t *testing.T, file []byte) {
	most := defaultLimits
	most.rowBytes, most.lines, most.unpacked = 1<<10, 1<<10, 1<<20
	first, err := read(bytes.NewReader(file), most)
	if err != nil {
		return
	}
	var out strings.Builder
	if err := Write(&out, first); err != nil {
		t.Fatal(err)
	}
	want := withoutLines(first)
	for i := range want {
		want[i].Time, want[i].Stack = want[i].Time.Truncate(time.Microsecond), nil
	}
	if got := withoutLines(mustRead(t, out.String())); !slices.Equal(got, want) {
		t.Errorf("written and read again, %+v became %+v", want, got)
	}
}

func BenchmarkRead(b *testing.B) {
	for _, events := range []int{1e4, 1e6} {
		log := bytes.NewBufferString(head)
		for i := range events {
			fmt.Fprintf(log, "1,00:00:00.000000,allocate,%#x,256,0x0\n", 256*(i+1))
		}
		b.Run(fmt.Sprint(events), func(b *testing.B) {
			b.SetBytes(int64(log.Len()))
			for b.Loop() {
				if _, err := Read(bytes.NewReader(log.Bytes())); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
