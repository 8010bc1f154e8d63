package main

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"
)

// logWriter keeps a server running whatever becomes of its log's reader. It drops lines rather than wait for one that has
// stalled, and SIGPIPE from one that has gone does not end the process.
type logWriter struct {
	lines       chan []byte // nil ends the writing
	dropped     atomic.Int64
	written     chan struct{}
	brokenPipes chan os.Signal
}

func newLogWriter(out io.Writer) *logWriter {
	w := &logWriter{lines: make(chan []byte, 1024), written: make(chan struct{}), brokenPipes: make(chan os.Signal, 1)}
	signal.Notify(w.brokenPipes, syscall.SIGPIPE)
	go func() {
		defer close(w.written)
		for line := <-w.lines; line != nil; line = <-w.lines {
			_, _ = out.Write(line) // There is nowhere to report a failure.
			if len(w.lines) <= 1 && w.dropped.Load() > 0 {
				fmt.Fprintf(out, "gpumem: the log was read too slowly, and %d of its lines are lost\n", w.dropped.Swap(0))
			}
		}
	}()
	return w
}

func (w *logWriter) Write(line []byte) (int, error) {
	if len(line) == 0 {
		return 0, nil
	}
	select {
	case w.lines <- bytes.Clone(line):
	default:
		w.dropped.Add(1)
	}
	return len(line), nil
}

// Close gives the reader a little time for the last lines.
func (w *logWriter) Close() {
	defer signal.Stop(w.brokenPipes)
	giveUp := time.After(2 * time.Second)
	select {
	case w.lines <- nil:
	case <-giveUp:
		return
	}
	select {
	case <-w.written:
	case <-giveUp:
	}
}
