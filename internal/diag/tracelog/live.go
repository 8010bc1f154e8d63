package tracelog

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

// A write for each row would cost a busy program too much, so rows beyond a burst and a steady rate go in batches.
const (
	burstRows  = 10_000
	rowEvery   = 50 * time.Microsecond
	batchRows  = 64
	batchDelay = 5 * time.Millisecond
)

// Live is a log of a running program, which may exit at any moment. It writes whole rows, promptly. Its first error
// is final. Any goroutine may use it.
type Live struct {
	writing sync.Mutex // held across a write, and taken before mu
	out     io.Writer
	spool   *spool // out, if it is one
	failed  func(error)
	batch   []byte // the rows being written

	mu     sync.Mutex // never held across a write, so Add does not wait for one
	clock  Clock
	paid   time.Duration // the time up to which the steady rate has been used
	rows   []byte
	count  int
	added  uint64 // rows so far
	timer  *time.Timer
	closed bool
	err    error

	due, written atomic.Uint64 // counted as added is
}

// LiveConfig holds the settings of a Live.
type LiveConfig struct {
	// Direct writes on the goroutine that calls WriteDue, so that an exit loses nothing. It suits a file. Otherwise
	// a goroutine writes, from a bounded queue.
	Direct bool
	// Patience is how long a full queue, or Close, waits for that goroutine before the log fails.
	Patience time.Duration
	// Failed, if not nil, is called once with the error that stops the log.
	Failed func(error)
}

// NewLive starts a log on w.
func NewLive(w io.Writer, cfg LiveConfig) *Live {
	l := &Live{out: wholeRows{w}, failed: cfg.Failed, clock: NewClock(time.Now()), rows: []byte(Header + "\n")}
	if !cfg.Direct {
		l.spool = newSpool(l.out, cfg.Patience)
		l.out = l.spool
	}
	l.timer = time.AfterFunc(batchDelay, func() { _ = l.Flush() }) // The error is kept.
	_ = l.Flush()
	return l
}

// Add stamps r with the time and queues it. It never writes, so it may be called under a lock. Call WriteDue soon after.
func (l *Live) Add(r Row) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil || l.closed {
		return
	}
	r.Time = l.clock.At(time.Now())
	l.rows = appendRow(l.rows, r)
	l.count++
	l.added++
	l.paid = max(l.paid, r.Time-burstRows*rowEvery)
	switch {
	case l.paid < r.Time:
		l.paid += rowEvery
		l.due.Store(l.added)
	case l.count >= batchRows:
		l.due.Store(l.added)
	case l.count == 1:
		l.timer.Reset(batchDelay)
	}
}

// WriteDue hands over the rows that should not wait for a batch to fill.
func (l *Live) WriteDue() {
	if due := l.due.Load(); due > l.written.Load() {
		l.writing.Lock()
		defer l.writing.Unlock()
		if due > l.written.Load() {
			_ = l.write() // The error is kept.
		}
	}
}

// Flush hands over all the rows, and returns the error that has stopped the log, if any.
func (l *Live) Flush() error {
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.write()
}

// write needs l.writing.
func (l *Live) write() error {
	l.mu.Lock()
	l.batch, l.rows, l.count = l.rows, l.batch[:0], 0
	added, closed, err := l.added, l.closed, l.err
	l.mu.Unlock()
	defer l.written.Store(added)
	if err != nil || closed || len(l.batch) == 0 && l.spool == nil {
		return err
	}
	_, err = l.out.Write(l.batch) // A spool answers even an empty write with its error.
	return l.fail(err)
}

// fail needs l.writing, and a log that has not failed before.
func (l *Live) fail(err error) error {
	if err == nil {
		return nil
	}
	l.mu.Lock()
	l.err = err
	l.mu.Unlock()
	if l.failed != nil {
		l.failed(err)
	}
	return err
}

// Close writes what is left. It does not close the writer.
func (l *Live) Close() error {
	l.writing.Lock()
	defer l.writing.Unlock()
	err := l.write()
	l.mu.Lock()
	wasClosed := l.closed
	l.closed = true
	l.timer.Stop()
	l.mu.Unlock()
	if l.spool != nil && !wasClosed {
		if unwritten := l.spool.close(); err == nil {
			err = l.fail(unwritten)
		}
	}
	return err
}

// wholeRows takes back the part of a row that a full disk let through, so that the file can still be read.
type wholeRows struct{ io.Writer }

func (w wholeRows) Write(rows []byte) (int, error) {
	n, err := w.Writer.Write(rows)
	if err == nil && n < len(rows) {
		err = io.ErrShortWrite
	}
	file, ok := w.Writer.(interface {
		io.Seeker
		Truncate(int64) error
	})
	if err == nil || !ok || n <= 0 {
		return n, err
	}
	whole := bytes.LastIndexByte(rows[:n], '\n') + 1
	if end, unseekable := file.Seek(int64(whole-n), io.SeekCurrent); unseekable == nil {
		err = errors.Join(err, file.Truncate(end))
	}
	return whole, err
}

// Clock gives the time of day in a way that never steps back.
type Clock struct{ midnight time.Time }

// NewClock counts from the midnight before start.
func NewClock(start time.Time) Clock {
	hour, minute, second := start.Clock()
	day := time.Duration((hour*60+minute)*60+second)*time.Second + time.Duration(start.Nanosecond())
	return Clock{start.Add(-day)}
}

// At is for Row.Time.
func (c Clock) At(t time.Time) time.Duration { return t.Sub(c.midnight) }
