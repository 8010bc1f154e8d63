package tracelog

import (
	"cmp"
	"fmt"
	"io"
	"sync"
	"time"
)

const (
	spoolSize       = 256 << 10
	defaultPatience = 2 * time.Second
)

// spool keeps a writer that is stuck from stopping the program. It has one caller at a time.
type spool struct {
	patience time.Duration
	work     chan struct{}
	progress chan struct{}

	mu      sync.Mutex
	queue   []byte
	writing bool
	err     error
}

func newSpool(w io.Writer, patience time.Duration) *spool {
	s := &spool{patience: cmp.Or(patience, defaultPatience), work: make(chan struct{}, 1), progress: make(chan struct{}, 1)}
	go s.drain(w)
	return s
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (s *spool) drain(w io.Writer) {
	var batch []byte
	for range s.work {
		s.mu.Lock()
		batch, s.queue = s.queue, batch[:0]
		if s.writing = len(batch) > 0 && s.err == nil; s.writing {
			s.mu.Unlock()
			signal(s.progress)
			_, err := w.Write(batch)
			s.mu.Lock()
			s.writing, s.err = false, cmp.Or(s.err, err)
		}
		s.mu.Unlock()
		signal(s.progress)
	}
}

func (s *spool) Write(rows []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(rows) == 0 {
		return 0, s.err
	}
	if err := s.await(func() bool { return len(s.queue) < spoolSize }); err != nil {
		return 0, err
	}
	s.queue = append(s.queue, rows...)
	signal(s.work)
	return len(rows), nil
}

// await needs the lock, which it releases while it waits.
func (s *spool) await(ready func() bool) error {
	for s.err == nil && !ready() {
		s.mu.Unlock()
		var stuck error
		select {
		case <-s.progress:
		case <-time.After(s.patience):
			stuck = fmt.Errorf("a write has taken more than %v; record to a faster disk", s.patience)
		}
		s.mu.Lock()
		s.err = cmp.Or(s.err, stuck)
	}
	return s.err
}

func (s *spool) close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer close(s.work)
	return s.await(func() bool { return len(s.queue) == 0 && !s.writing })
}
