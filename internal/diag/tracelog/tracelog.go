// Package tracelog writes allocation logs in RMM's CSV format. It imports nothing of gpumem, so allocators can use it.
package tracelog

import (
	"bufio"
	"io"
	"strconv"
	"time"
)

// The values of the Action column.
const (
	Allocate        = "allocate"
	Free            = "free"
	AllocateFailure = "allocate failure"
)

// Header is a log's first line.
const Header = "Thread,Time,Action,Pointer,Size,Stream"

// Row is one line of a log.
type Row struct {
	Thread  uint64
	Time    time.Duration // written in microseconds, wrapping at 24 hours
	Action  string
	Pointer uint64
	Size    int
	Stream  uint64
}

// Writer buffers rows. After a failed write, every call returns that error. It is not safe for concurrent use.
type Writer struct {
	out  *bufio.Writer
	line []byte
}

// NewWriter starts a log on w.
func NewWriter(w io.Writer) *Writer {
	out := bufio.NewWriterSize(w, 64<<10)
	_, _ = out.WriteString(Header + "\n") // bufio keeps an error for the next call
	return &Writer{out: out}
}

// Write adds a row, without allocating.
func (w *Writer) Write(r Row) error {
	w.line = appendRow(w.line[:0], r)
	_, err := w.out.Write(w.line)
	return err
}

func appendRow(line []byte, r Row) []byte {
	line = append(strconv.AppendUint(line, r.Thread, 10), ',')
	line = append(appendClock(line, r.Time), ',')
	line = append(append(line, r.Action...), ',')
	if r.Pointer == 0 {
		line = append(line, "(nil)"...)
	} else {
		line = appendHex(line, r.Pointer)
	}
	line = strconv.AppendInt(append(line, ','), int64(r.Size), 10)
	return append(appendHex(append(line, ','), r.Stream), '\n')
}

// Flush writes out what is buffered.
func (w *Writer) Flush() error { return w.out.Flush() }

func appendHex(line []byte, n uint64) []byte {
	return strconv.AppendUint(append(line, "0x"...), n, 16)
}

func appendClock(line []byte, t time.Duration) []byte {
	const day = 24 * time.Hour
	t = (t%day + day) % day
	line = append(appendPadded(line, t/time.Hour, 10), ':')
	line = append(appendPadded(line, t%time.Hour/time.Minute, 10), ':')
	line = append(appendPadded(line, t%time.Minute/time.Second, 10), '.')
	return appendPadded(line, t%time.Second/time.Microsecond, 100000)
}

// appendPadded writes the decimal digits of n, starting with the one that is worth place.
func appendPadded(line []byte, n, place time.Duration) []byte {
	for ; place > 0; place /= 10 {
		line = append(line, '0'+byte(n/place%10))
	}
	return line
}
