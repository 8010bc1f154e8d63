package launch

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// longestLine is the length at which an unfinished line is printed rather than buffered.
	longestLine = 1 << 20
	// drainTimeout is how long a pipe may stay open after its rank has been killed, held by a process that left the
	// rank's process group.
	drainTimeout = time.Second
)

// ErrOutputBlocked is part of the error of a job that was stopped while nobody read its output. Printing may block too.
var ErrOutputBlocked = errors.New("some of the ranks' output is lost, because nothing was reading it")

// output relays a rank's standard output and error.
type output struct {
	readers, writers []*os.File
	drained          chan struct{}
	finishing        atomic.Bool
}

func (s *supervisor) capture(cmd *exec.Cmd, label string) (*output, error) {
	outRead, outWrite, outErr := os.Pipe()
	errRead, errWrite, errErr := os.Pipe()
	o := &output{readers: []*os.File{outRead, errRead}, writers: []*os.File{outWrite, errWrite}, drained: make(chan struct{})}
	if err := errors.Join(outErr, errErr); err != nil {
		closeAll(append(o.readers, o.writers...))
		return nil, err
	}
	if cmd.Stdout, cmd.Stderr = outWrite, errWrite; s.Stderr == nil {
		cmd.Stderr = outWrite
	}
	go func() {
		var both sync.WaitGroup
		both.Go(func() { s.relay(s.Stdout, &drainReader{outRead, o, drainTimeout}, label) })
		both.Go(func() { s.relay(s.Stderr, &drainReader{errRead, o, drainTimeout}, label) })
		both.Wait()
		closeAll(o.readers)
		close(o.drained)
	}()
	return o, nil
}

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

func (o *output) started() { closeAll(o.writers) }

// finish reports whether all the output was passed on before ctx ended.
func (o *output) finish(ctx context.Context) bool {
	o.finishing.Store(true)
	for _, r := range o.readers {
		_ = r.SetReadDeadline(time.Now().Add(drainTimeout))
	}
	select {
	case <-o.drained:
		return true
	case <-ctx.Done():
		return false
	}
}

// drainReader reads a rank's pipe, for at most drainTimeout once the rank has ended. Only time spent reading counts, so
// that a slow terminal loses no output.
type drainReader struct {
	file *os.File
	out  *output
	left time.Duration
}

func (p *drainReader) Read(data []byte) (int, error) {
	if p.out.finishing.Load() {
		start := time.Now()
		_ = p.file.SetReadDeadline(start.Add(p.left))
		defer func() { p.left -= max(time.Since(start), time.Millisecond) }()
	}
	return p.file.Read(data)
}

func (s *supervisor) relay(to io.Writer, from io.Reader, label string) {
	lines := bufio.NewScanner(from)
	lines.Buffer(make([]byte, 64<<10), 2*longestLine)
	lines.Split(splitLines)
	for lines.Scan() {
		line := append(append([]byte(label), lines.Bytes()...), '\n')
		s.write(to, line)
	}
}

// write only notes an error, so that a full disk does not end a long job. A reader that has gone does end it.
func (s *supervisor) write(to io.Writer, line []byte) {
	s.outputMu.Lock()
	defer s.outputMu.Unlock()
	_, err := to.Write(line)
	if s.outputErr == nil {
		s.outputErr = err
	}
	if errors.Is(err, syscall.EPIPE) && len(s.unread) == 0 {
		s.unread <- struct{}{}
	}
}

// splitLines also ends a line at a lone carriage return, so that progress bars show and cannot erase the label.
func splitLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	end := bytes.IndexAny(data, "\r\n")
	switch {
	case end >= 0 && data[end] == '\n':
		return end + 1, data[:end], nil
	case end >= 0 && bytes.HasPrefix(data[end:], []byte("\r\n")):
		return end + 2, data[:end], nil
	case end >= 0 && (end+1 < len(data) || atEOF):
		return end + 1, data[:end], nil
	case len(data) >= longestLine || atEOF && len(data) > 0:
		return len(data), data, nil
	}
	return 0, nil, nil
}
