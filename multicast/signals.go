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
// its streams without releasing those of a rank that does not know of the failure yet.
const (
	barrierWord = iota
	signalWord
	barrierReceipt // see receipt
	signalReceipt
	wordsPerRank
)

func inboxSize(ranks int) int { return bytesize.RoundUp(ranks*wordsPerRank*wordSize, cacheLine) }

// signals is counters that streams store and wait for. The inboxes are in sharedState or, across nodes, in the blocks.
type signals struct {
	words                  driver.Words
	firstInbox, inboxPitch int
	shared                 *sharedState // nil across nodes
	others                 []int
	// inProcess marks the ranks in this process, on GPUs. They share a few hardware queues, where a wait that is ahead
	// of the store it needs blocks that store for ever. So such a wait is queued only after its store.
	inProcess []bool

	barriers       sequence
	calls, history uint32     // of barriers, collectives, closes and resizes, under barriers.mu
	sent, awaited  []sequence // by rank
}

// sequence numbers one kind of operation in the order of queueing.
type sequence struct {
	mu     sync.Mutex
	count  atomic.Uint32      // written under mu
	latest *timeline.Timeline // of the last store
	ops    []driver.WordOp    // reused, to avoid allocating
}

func (s *signals) initCounts(own, ranks int, first uint32) {
	s.sent, s.awaited = make([]sequence, ranks), make([]sequence, ranks)
	s.barriers.count.Store(first)
	for rank := range ranks {
		s.sent[rank].count.Store(first)
		s.awaited[rank].count.Store(first)
		if rank != own {
			s.others = append(s.others, rank)
		}
	}
}

// inheritSignals carries over from the old region the signals that were sent and not yet waited for.
func (r *region) inheritSignals(old []queuedCounts) {
	for from := range r.awaited {
		r.awaited[from].count.Add(old[r.rank].Awaited[from] - old[from].Sent[r.rank])
	}
}

func (s *signals) offset(to, from, word int) int {
	return s.firstInbox + to*s.inboxPitch + (from*wordsPerRank+word)*wordSize
}

// receipt is the offset of a word that counts this rank's finished stores to another rank. On one node it is the stored
// word itself. Across nodes it is a copy in this rank's inbox, since the other's memory is lost if its node dies.
func (r *region) receipt(to, word int) int {
	if r.shared != nil {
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
		seq := &r.sent[to]
		seq.mu.Lock()
		defer seq.mu.Unlock()
		return r.failIf(r.storeAndWait(s.Timeline(), seq, signalWord, []int{to}, nil))
	}))
}

// Wait holds later work on s back until a rank's next signal to this one: the nth Wait passes at the nth Signal. That
// work sees what the other's stream wrote before the signal.
func (m *Memory) Wait(s *gpumem.Stream, from int) error {
	return fail("wait", m.queue(s, func(r *region, s *core.Stream) error {
		if err := r.checkRank(from); err != nil {
			return err
		}
		seq := &r.awaited[from]
		seq.mu.Lock()
		defer seq.mu.Unlock()
		return r.failIf(r.storeAndWait(s.Timeline(), seq, signalWord, nil, []int{from}))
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
	// Acquire before checking for failure: a concurrent one then either marks this stream, or is seen below.
	ref, err := r.owner.Acquire(s, core.Write)
	if err != nil {
		return err
	}
	defer ref.Release()
	r.catchUp()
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

// storeAndWait increments seq, then queues a store of the new count to each rank in to, and a wait for it from each
// rank in from. The caller holds seq.mu.
func (r *region) storeAndWait(line *timeline.Timeline, seq *sequence, word int, to, from []int) error {
	count, ops := seq.count.Add(1), seq.ops[:0]
	if len(to) > 0 {
		receipt := r.receipt(to[len(to)-1], word)
		if seq.latest != nil && seq.latest != line { // The last store, on another stream, must not be overtaken.
			ops = append(ops, driver.WordOp{Offset: receipt, Value: count - 1, Wait: true})
		}
		seq.latest = line
		for _, rank := range to {
			ops = append(ops, driver.WordOp{Offset: r.offset(rank, r.rank, word), Value: count})
		}
		if r.shared == nil {
			ops = append(ops, driver.WordOp{Offset: receipt, Value: count})
		}
	}
	if r.anyInProcess(to) || r.anyInProcess(from) {
		if err := r.queueWords(line, ops); err != nil {
			return err
		}
		if err := r.syncInProcess(word, count, to, from); err != nil {
			return err
		}
		ops = ops[:0]
	}
	for _, rank := range from {
		ops = append(ops, driver.WordOp{Offset: r.offset(r.rank, rank, word), Value: count, Wait: true})
	}
	seq.ops = ops
	return r.queueWords(line, ops)
}

func (r *region) queueWords(line *timeline.Timeline, ops []driver.WordOp) error {
	if len(ops) == 0 {
		return nil
	}
	return line.Queue(func(s driver.Stream) error { return r.driver().QueueWords(s, r.words, ops) })
}

func (s *signals) anyInProcess(ranks []int) bool {
	for _, rank := range ranks {
		if s.inProcess[rank] {
			return true
		}
	}
	return false
}

// syncInProcess tells the ranks in this process that this rank's stores have been queued, and blocks until theirs have.
func (r *region) syncInProcess(word int, count uint32, to, from []int) error {
	for _, rank := range to {
		if r.inProcess[rank] {
			r.shared.queued(r.offset(rank, r.rank, word)).Store(count)
		}
	}
	start := time.Now()
	giveUp := func() bool { return r.err() != nil || time.Since(start) > r.g.Timeout() }
	for _, rank := range from {
		if r.inProcess[rank] && !r.shared.queued(r.offset(r.rank, rank, word)).Await(count, giveUp) {
			return fmt.Errorf("it waited for rank %d, of the same process, to queue its signal: %w", rank, context.DeadlineExceeded)
		}
	}
	return nil
}
