package multicast

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/ops"
)

// sequences is all that a rank numbers on a region.
type sequences struct {
	barriers      sequence   // and collectives
	sent, awaited []sequence // by rank
}

// sequence numbers one kind of operation in the order of queueing. Each stores its count for some ranks, and waits for
// that of some.
//
// At first the CPU counts, and the stream gets memory operations. A graph would replay the same counts, so from the first
// capture on, kernels count on the device. The two ways store the same values, so each rank changes over when it has to.
type sequence struct {
	word      int
	to, from  []int
	tally     int     // the offset in the block of two words: the stores that kernels have made, and their waits
	lockOrder uintptr // the same, as an address, and so no other sequence's
	siblings

	mu       sync.Mutex
	count    atomic.Uint32 // written under mu
	byKernel bool
	base     uint32 // the count before the first kernel
	// last is the end of the latest turn, which the next work must follow, even on another stream.
	last timeline.Mark

	lastStore *timeline.Timeline // of a memory operation, until a turn has followed it

	// These are reused, to avoid allocating.
	ops     []driver.WordOp
	ownStep [1]step
	ownCall [1]call
}

func talliesSize(ranks int) int { return (1 + 2*ranks) * 2 * wordSize }

// all lists the sequences in the order of their tallies.
func (s *sequences) all() []*sequence {
	list := []*sequence{&s.barriers}
	for rank := range s.sent {
		list = append(list, &s.sent[rank], &s.awaited[rank])
	}
	return list
}

func (r *region) initSequences() {
	r.sent, r.awaited, r.barriers.word = make([]sequence, r.ranks), make([]sequence, r.ranks), barrierWord
	for rank := range r.ranks {
		r.sent[rank].word, r.sent[rank].to = signalWord, []int{rank}
		r.awaited[rank].word, r.awaited[rank].from = signalWord, []int{rank}
		if rank != r.rank {
			r.barriers.to = append(r.barriers.to, rank)
		}
	}
	r.barriers.from = r.barriers.to
	for i, seq := range r.all() {
		seq.tally = r.tallies + i*2*wordSize
		seq.lockOrder = r.base + uintptr(seq.tally)
		seq.count.Store(r.firstCount)
	}
}

// inheritSignals carries over from the old region the signals that were sent and not yet waited for.
func (r *region) inheritSignals(old []queuedCounts) {
	for from := range r.awaited {
		r.awaited[from].count.Add(old[r.rank].Awaited[from] - old[from].Sent[r.rank])
	}
}

// moveToKernels needs seq.mu.
func (seq *sequence) moveToKernels() {
	if !seq.byKernel {
		seq.byKernel, seq.base = true, seq.count.Load()
	}
}

// followLast makes a stream follow the sequence's latest turn. The caller holds seq.mu.
func (seq *sequence) followLast(s *core.Stream) error {
	if err := s.Follow(seq.last); err != nil {
		return fmt.Errorf("follow the memory's last work, on another stream: %w", err)
	}
	return nil
}

// awaitLastStore appends a wait for seq's latest memory operation if that is on another stream, where it must not be overtaken.
func (r *region) awaitLastStore(ops []driver.WordOp, seq *sequence, line *timeline.Timeline) []driver.WordOp {
	if seq.lastStore == nil || seq.lastStore == line {
		return ops
	}
	return append(ops, driver.WordOp{Offset: r.receipt(seq.to[len(seq.to)-1], seq.word), Value: seq.count.Load(), Wait: true})
}

// count queues seq's next stores and waits. The caller holds seq.mu.
func (w *work) count(seq *sequence) error {
	if !seq.byKernel {
		return w.countByWords(seq)
	}
	row := func(tally int, ranks []int, offset func(rank int) int) kernels.Counters {
		first, words, skipped := ranks[0], 1, -1
		if seq == &w.barriers {
			first, words, skipped = 0, w.ranks, w.rank
		}
		return kernels.Counters{
			Tally: w.block(w.rank) + uintptr(tally), Base: seq.base,
			First: w.deviceWord(offset(first)), Pitch: offset(1) - offset(0), Words: words, Skipped: skipped,
		}
	}
	if seq.to != nil {
		theirs := row(seq.tally, seq.to, func(rank int) int { return w.offset(rank, w.rank, seq.word) })
		if err := w.launch(w.kernels.Post(theirs)); err != nil {
			return err
		}
	}
	if seq.from == nil {
		return nil
	}
	own := row(seq.tally+wordSize, seq.from, func(rank int) int { return w.offset(w.rank, rank, seq.word) })
	return w.launch(w.kernels.Await(own, w.alarm()))
}

func (w *work) countByWords(seq *sequence) error {
	line := w.s.Timeline()
	ops := w.awaitLastStore(seq.ops[:0], seq, line)
	count := seq.count.Add(1)
	if seq.to != nil {
		seq.lastStore = line
		for _, rank := range seq.to {
			ops = append(ops, driver.WordOp{Offset: w.offset(rank, w.rank, seq.word), Value: count})
		}
		if w.shared == nil {
			ops = append(ops, driver.WordOp{Offset: w.receipt(seq.to[len(seq.to)-1], seq.word), Value: count})
		}
	}
	if seq.hasSiblings() {
		if err := w.queueWords(line, ops); err != nil {
			return err
		}
		seq.announceQueued(count)
		if err := w.awaitQueued(seq, count); err != nil {
			return err
		}
		ops = ops[:0]
	}
	for _, rank := range seq.from {
		ops = append(ops, driver.WordOp{Offset: w.offset(w.rank, rank, seq.word), Value: count, Wait: true})
	}
	seq.ops = ops
	return w.queueWords(line, ops)
}

func (r *region) queueWords(line *timeline.Timeline, ops []driver.WordOp) error {
	if len(ops) == 0 {
		return nil
	}
	return line.Queue(func(s driver.Stream) error { return r.driver().QueueWords(s, r.words, ops) })
}

// recount takes the signals' counts from the device, after graphs whose launches nobody has counted. All work has finished.
func (r *region) recount(ctx context.Context) error {
	signals := r.all()[1:]
	if !r.untracked.Load() || !slices.ContainsFunc(signals, func(seq *sequence) bool { return seq.byKernel }) {
		return nil
	}
	part, err := r.partOf(r.rank, r.tallies, talliesSize(r.ranks))
	if err != nil {
		return err
	}
	s, err := r.dev.NewStream(0)
	if err != nil {
		return err
	}
	defer s.Close()
	tallies := make([]byte, part.Len())
	if err := ops.Download(ctx, part, s, tallies); err != nil {
		return err
	}
	for _, seq := range signals {
		if own := tallies[seq.tally-r.tallies:]; seq.byKernel { // It only stores or only waits, so one tally is 0.
			seq.count.Store(seq.base + binary.LittleEndian.Uint32(own) + binary.LittleEndian.Uint32(own[wordSize:]))
		}
	}
	return nil
}
