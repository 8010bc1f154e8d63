package tracelog

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

var someRow = Row{Action: Allocate, Pointer: 1 << 40, Size: 1 << 20}

func TestStuckWriterStopsOnlyTheLog(t *testing.T) {
	unstick := make(chan struct{})
	defer close(unstick)
	reports := 0
	l := NewLive(writerFunc(func(p []byte) (int, error) { <-unstick; return len(p), nil }),
		LiveConfig{Patience: 10 * time.Millisecond, Failed: func(error) { reports++ }})
	for range 100_000 {
		addRow(l)
	}
	if err := l.Close(); err == nil || !strings.Contains(err.Error(), "faster disk") || reports != 1 {
		t.Errorf("got %v, reported %d times", err, reports)
	}
	if queued := len(l.spool.queue); queued > 2*spoolSize {
		t.Errorf("%d bytes are queued", queued)
	}
}

func TestSlowWriterLosesNothing(t *testing.T) {
	lines, largest := 0, 0
	l := NewLive(writerFunc(func(p []byte) (int, error) {
		time.Sleep(10 * time.Millisecond)
		lines, largest = lines+bytes.Count(p, []byte("\n")), max(largest, len(p))
		return len(p), nil
	}), LiveConfig{Patience: time.Minute})
	for range 100_000 {
		addRow(l)
	}
	if err := l.Close(); err != nil || lines != 100_001 || largest > 2*spoolSize {
		t.Errorf("got %v after %d lines, and a write of %d bytes", err, lines, largest)
	}
}

func TestBusyLogKeepsBackLessThanABatchAndNotForLong(t *testing.T) {
	var lines atomic.Int64
	l := NewLive(writerFunc(func(p []byte) (int, error) {
		lines.Add(int64(bytes.Count(p, []byte("\n"))))
		return len(p), nil
	}), LiveConfig{Direct: true})
	defer l.Close()
	const rows = 5*burstRows + 1
	for i := range int64(rows) {
		if addRow(l); i-lines.Load() >= batchRows {
			t.Fatalf("%d of %d rows are written", lines.Load(), i)
		}
	}
	for deadline := time.Now().Add(10 * time.Second); lines.Load() != 1+rows; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("only %d lines were ever written", lines.Load())
		}
	}
}

// smallDisk fills up in the middle of a write.
type smallDisk struct {
	*os.File
	room int
}

var errFull = errors.New("full")

func (d *smallDisk) Write(p []byte) (int, error) {
	n, err := d.File.Write(p[:min(len(p), d.room)])
	if d.room -= n; n < len(p) {
		err = errFull
	}
	return n, err
}

func TestFullDiskLeavesWholeRows(t *testing.T) {
	file, _, err := Create(filepath.Join(t.TempDir(), "log.csv"), "")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	l := NewLive(&smallDisk{file, len(Header) + 1 + 2*len(appendRow(nil, someRow)) + 9}, LiveConfig{})
	for range 5 {
		addRow(l)
	}
	if err := l.Close(); !errors.Is(err, errFull) {
		t.Errorf("got %v", err)
	}
	if text, _ := os.ReadFile(file.Name()); bytes.Count(text, []byte("\n")) != 3 || text[len(text)-1] != '\n' {
		t.Errorf("the file holds %q", text)
	}
}

func TestLogsMadeAtOnceGetAFileEach(t *testing.T) {
	folder := t.TempDir()
	var makers sync.WaitGroup
	for range 16 {
		makers.Go(func() {
			file, _, err := Create(filepath.Join(folder, "log.csv"), "")
			if err == nil {
				err = errors.Join(NewLive(file, LiveConfig{Direct: true}).Close(), file.Close())
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	makers.Wait()
	if files, _ := os.ReadDir(folder); len(files) != 16 {
		t.Errorf("there are %d files", len(files))
	}
}

func addRow(l *Live) {
	l.Add(someRow)
	l.WriteDue()
}

func TestAddDoesNotWaitForAWrite(t *testing.T) {
	var stuck atomic.Bool
	writing, resume := make(chan struct{}), make(chan struct{})
	var lines int
	l := NewLive(writerFunc(func(p []byte) (int, error) {
		if stuck.Swap(false) {
			close(writing)
			<-resume
		}
		lines += bytes.Count(p, []byte("\n"))
		return len(p), nil
	}), LiveConfig{Direct: true})
	stuck.Store(true)
	go addRow(l)
	<-writing
	l.Add(someRow)
	close(resume)
	if err := l.Close(); err != nil || lines != 3 {
		t.Errorf("got %v after %d lines, want the header and two rows", err, lines)
	}
}
