package multicast

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const (
	wordSize  = 4
	cacheLine = 128
)

// An inbox has these words for each rank. A rank waits only on its own inbox, so that after a failure it can release
// its streams without releasing those of a rank that does not know of the failure yet.
const (
	// Counts.
	barrierWord = iota
	signalWord
	barrierReceipt // see receipt
	signalReceipt
	// Constants: 0 or 1.
	arrivedWord
	finishedWord
	alarmWord // only the rank's own is used; see kernels.Barrier
	wordsPerRank
)

func inboxSize(ranks int) int { return bytesize.RoundUp(ranks*wordsPerRank*wordSize, cacheLine) }

// firstValue is that of the word at an offset in an inbox.
func firstValue(offset int, firstCount uint32) uint32 {
	if offset/wordSize%wordsPerRank < arrivedWord {
		return firstCount
	}
	return 0
}

// inboxes is words that streams store and wait for. They are in sharedState or, across nodes, in the blocks.
type inboxes struct {
	words                  driver.Words
	firstInbox, inboxPitch int
	shared                 *sharedState // nil across nodes
	// entry and exit are the barriers around a collective's kernel, where those are by constants.
	entry, exit []driver.WordOp
}

func (b *inboxes) offset(to, from, word int) int {
	return b.firstInbox + to*b.inboxPitch + (from*wordsPerRank+word)*wordSize
}

// deviceWord is the address at which kernels find a word.
func (b *inboxes) deviceWord(offset int) uintptr { return b.words.Device + uintptr(offset) }

func (r *region) alarm() uintptr { return r.deviceWord(r.offset(r.rank, r.rank, alarmWord)) }

// receipt is the offset of a word that counts this rank's finished stores to another rank. On one node it is the stored
// word itself. Across nodes it is a copy in this rank's inbox, since the other's memory is lost if its node dies.
func (r *region) receipt(to, word int) int {
	if r.shared != nil {
		return r.offset(to, r.rank, word)
	}
	return r.offset(r.rank, to, word+barrierReceipt)
}

// prepareConstants makes barriers that a graph can replay: set each peer's word, wait for one's own, and reset those. A peer
// sets a word again only once it has passed the other barrier, and so after the reset.
//
// Ranks of one process keep to counts, which tell each when another has queued its store.
func (b *builder) prepareConstants() {
	if b.processHasRanks {
		return
	}
	barrier := func(word int) (ops []driver.WordOp) {
		for _, rank := range b.barriers.to {
			ops = append(ops, driver.WordOp{Offset: b.offset(rank, b.rank, word), Value: 1})
		}
		for _, rank := range b.barriers.from {
			own := b.offset(b.rank, rank, word)
			ops = append(ops, driver.WordOp{Offset: own, Value: 1, Wait: true}, driver.WordOp{Offset: own})
		}
		return ops
	}
	b.entry, b.exit = barrier(arrivedWord), barrier(finishedWord)
}
