package multicast

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

const (
	wordSize  = 4
	cacheLine = 128
)

// An inbox has these words for each rank. A rank waits only on its own inbox, so that after a failure it can release
// its streams without releasing those of a rank that has not heard yet.
const (
	barrierWord = iota
	signalWord
	barrierReceipt // see receipt
	signalReceipt
	wordsPerRank
)

func inboxSize(ranks int) int { return bytesize.RoundUp(ranks*wordsPerRank*wordSize, cacheLine) }

// signals is counters that streams store and wait for. The inboxes are on the board or, across nodes, in the blocks.
type signals struct {
	words                  driver.Words
	firstInbox, inboxPitch int
	board                  *board // nil across nodes
	others                 []int
	// siblings marks the ranks in this process, on GPUs. They share a few hardware queues, where a wait that is ahead
	// of the store it needs blocks that store for ever. So such a wait is queued only after its store.
	siblings []bool

	barriers       lane
	calls, history uint32 // of barriers, collectives, closes and resizes, under barriers.mu
	sent, awaited  []lane // by rank
}

// lane numbers one kind of operation in the order of queueing.
type lane struct {
	mu     sync.Mutex
	count  atomic.Uint32      // written under mu
	latest *timeline.Timeline // of the last store
	ops    []driver.WordOp    // kept for its room
}

func (s *signals) initCounts(own, ranks int, first uint32) {
	s.sent, s.awaited = make([]lane, ranks), make([]lane, ranks)
	s.barriers.count.Store(first)
	for rank := range ranks {
		s.sent[rank].count.Store(first)
		s.awaited[rank].count.Store(first)
		if rank != own {
			s.others = append(s.others, rank)
		}
	}
}

// inheritSignals lets as many waits pass as the old region had signals to spare.
func (r *region) inheritSignals(old []tally) {
	for from := range r.awaited {
		r.awaited[from].count.Add(old[r.rank].Awaited[from] - old[from].Sent[r.rank])
	}
}

func (s *signals) offset(to, from, word int) int {
	return s.firstInbox + to*s.inboxPitch + (from*wordsPerRank+word)*wordSize
}

// receipt is a word that shows how many of this rank's stores to another have run. On the board it is the stored
// word itself. Across nodes it is a copy in this rank's inbox, since the other's memory may go with its node.
func (r *region) receipt(to, word int) int {
	if r.board != nil {
		return r.offset(to, r.rank, word)
	}
	return r.offset(r.rank, to, word+barrierReceipt)
}

// Barrier holds later work on s back until every rank's stream has reached its Barrier. That work sees what they
// wrote before it.
func (m *Memory) Barrier(s *gpumem.Stream) error {
	return fail("barrier", m.queue(s, func(r *region, s *core.Stream) error {
		return r.collective(s, call{op: opBarrier})
	}))
}

// Signal queues a signal to a rank, behind the work on s.
func (m *Memory) Signal(s *gpumem.Stream, to int) error {
	return fail("signal", m.queue(s, func(r *region, s *core.Stream) error {
		if err := r.checkRank(to); err != nil {
			return err
		}
		l := &r.sent[to]
		l.mu.Lock()
		defer l.mu.Unlock()
		return r.failIf(r.step(s.Timeline(), l, signalWord, []int{to}, nil))
	}))
}

// Wait holds later work on s back until a rank's next signal to this one: the nth Wait passes at the nth Signal. That
// work sees what the other's stream wrote before the signal.
func (m *Memory) Wait(s *gpumem.Stream, from int) error {
	return fail("wait", m.queue(s, func(r *region, s *core.Stream) error {
		if err := r.checkRank(from); err != nil {
			return err
		}
		l := &r.awaited[from]
		l.mu.Lock()
		defer l.mu.Unlock()
		return r.failIf(r.step(s.Timeline(), l, signalWord, nil, []int{from}))
	}))
}

// queue calls fn if s can take work on the memory.
func (m *Memory) queue(stream *gpumem.Stream, fn func(*region, *core.Stream) error) error {
	if _, err := m.region(); err != nil {
		return err
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	r, err := m.region()
	if err != nil {
		return err
	}
	s := (*core.Stream)(stream)
	if err := r.checkStream(s); err != nil {
		return err
	}
	// The pin comes first: a failure then either finds the stream on the record, or is found below.
	pin, err := r.owner.Acquire(s, core.Write)
	if err != nil {
		return err
	}
	defer pin.Release()
	if err := r.err(); err != nil {
		r.owner.Fail(err) // The group's callback may not have run yet.
		return err
	}
	if err := s.Timeline().Fault(); err != nil {
		return fmt.Errorf("the stream has failed, so its data cannot be trusted: %w", err)
	}
	return fn(r, s)
}

func (r *region) checkStream(s *core.Stream) error {
	err := s.Check()
	if err == nil { // A graph would replay the same counts.
		err = s.Timeline().QueueUncaptured(func(driver.Stream) error { return nil })
	}
	if errors.Is(err, driver.ErrDeviceLost) && s.Device() == r.dev {
		return r.fail(err) // The others would wait for this rank for ever.
	}
	return err
}

// step counts on, stores the count at some ranks and waits for it from some. The caller holds l.mu.
func (r *region) step(line *timeline.Timeline, l *lane, word int, to, from []int) error {
	count, ops := l.count.Add(1), l.ops[:0]
	if len(to) > 0 {
		receipt := r.receipt(to[len(to)-1], word)
		if l.latest != nil && l.latest != line { // The last store, on another stream, must not be overtaken.
			ops = append(ops, driver.WordOp{Offset: receipt, Value: count - 1, Wait: true})
		}
		l.latest = line
		for _, rank := range to {
			ops = append(ops, driver.WordOp{Offset: r.offset(rank, r.rank, word), Value: count})
		}
		if r.board == nil {
			ops = append(ops, driver.WordOp{Offset: receipt, Value: count})
		}
	}
	if r.hasSibling(to) || r.hasSibling(from) {
		if err := r.queueWords(line, ops); err != nil {
			return err
		}
		if err := r.meetSiblings(word, count, to, from); err != nil {
			return err
		}
		ops = ops[:0]
	}
	for _, rank := range from {
		ops = append(ops, driver.WordOp{Offset: r.offset(r.rank, rank, word), Value: count, Wait: true})
	}
	l.ops = ops
	return r.queueWords(line, ops)
}

func (r *region) queueWords(line *timeline.Timeline, ops []driver.WordOp) error {
	if len(ops) == 0 {
		return nil
	}
	return line.Queue(func(s driver.Stream) error { return r.driver().QueueWords(s, r.words, ops) })
}

func (s *signals) hasSibling(ranks []int) bool {
	for _, rank := range ranks {
		if s.siblings[rank] {
			return true
		}
	}
	return false
}

// meetSiblings tells siblings that this rank's stores have been queued, and blocks until theirs have.
func (r *region) meetSiblings(word int, count uint32, to, from []int) error {
	for _, rank := range to {
		if r.siblings[rank] {
			r.board.queued(r.offset(rank, r.rank, word)).Store(count)
		}
	}
	start := time.Now()
	giveUp := func() bool { return r.err() != nil || time.Since(start) > r.g.Timeout() }
	for _, rank := range from {
		if r.siblings[rank] && !r.board.queued(r.offset(r.rank, rank, word)).Await(count, giveUp) {
			return fmt.Errorf("it waited for rank %d, of the same process, to queue its signal: %w", rank, context.DeadlineExceeded)
		}
	}
	return nil
}
