package multicast

import (
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

// recentCalls is how far apart two ranks can be and still compare a call.
const recentCalls = 1024

// sharedState is host memory that the ranks of one node share. It holds, for each rank:
//
//   - its inbox, which streams write and wait on;
//   - notes in the layout of an inbox, which only CPUs touch (see siblings);
//   - a cache line in which it acknowledges the group's failure, with the status words beside rank 0's;
//   - a digest of each of its recent calls.
type sharedState struct {
	base  uintptr
	ranks int
}

func sharedStateSize(ranks int) int {
	return bytesize.RoundUp(ranks*(2*inboxSize(ranks)+cacheLine+recentCalls*8), os.Getpagesize())
}

func (b *sharedState) word(offset int) *shm.Counter { return shm.CounterAt(b.base + uintptr(offset)) }

// note is the CPUs' word that matches the inbox word at offset.
func (b *sharedState) note(offset int) *shm.Counter {
	return b.word(b.ranks*inboxSize(b.ranks) + offset)
}

func (b *sharedState) failureAck(rank int) *shm.Counter {
	return b.word(2*b.ranks*inboxSize(b.ranks) + rank*cacheLine)
}

// The status words, which any rank may set.
const (
	failedStatus    = iota + 1 // before it releases its waits
	mismatchStatus             // by a kernel that has met another call's
	untrackedStatus            // see stopTracking
)

func (b *sharedState) statusOffset(status int) int {
	return 2*b.ranks*inboxSize(b.ranks) + status*wordSize
}

func (b *sharedState) failed() *shm.Counter { return b.word(b.statusOffset(failedStatus)) }

func (b *sharedState) mismatch() *shm.Counter { return b.word(b.statusOffset(mismatchStatus)) }

func (b *sharedState) untracked() *shm.Counter { return b.word(b.statusOffset(untrackedStatus)) }

func (b *sharedState) digest(rank int, call uint32) *atomic.Uint64 {
	offset := b.ranks*(2*inboxSize(b.ranks)+cacheLine) + (rank*recentCalls+int(call%recentCalls))*8
	return (*atomic.Uint64)(unsafe.Pointer(&driver.Bytes(b.base+uintptr(offset), 8)[0]))
}

func (b *sharedState) reset(rank int, count uint32) {
	size := inboxSize(b.ranks)
	for offset := rank * size; offset < (rank+1)*size; offset += wordSize {
		b.word(offset).Store(firstValue(offset%size, count))
		b.note(offset).Store(count)
	}
}

// packDigest joins a call's number and digest in one word. The result is never 0, which marks an unused word.
func packDigest(call, digest uint32) uint64 { return uint64(call)<<32 | uint64(digest|1) }

// compare posts the digest of a rank's numbered call, and finds a rank that has posted another. Each posts before it
// looks, so of any two the later one sees the earlier.
func (b *sharedState) compare(own int, call, digest uint32) (other int, differs bool) {
	posted := packDigest(call, digest)
	b.digest(own, call).Store(posted)
	for rank := range b.ranks {
		if seen := b.digest(rank, call).Load(); seen != 0 && uint32(seen>>32) == call && seen != posted {
			return rank, true
		}
	}
	return 0, false
}
