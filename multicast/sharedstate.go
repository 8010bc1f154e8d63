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
//   - a copy of the inbox that the CPUs write as soon as a store has been queued;
//   - a cache line in which it acknowledges the group's failure;
//   - a digest of each of its recent calls.
type sharedState struct {
	base  uintptr
	ranks int
}

func sharedStateSize(ranks int) int {
	return bytesize.RoundUp(ranks*(2*inboxSize(ranks)+cacheLine+recentCalls*8), os.Getpagesize())
}

func (b *sharedState) word(offset int) *shm.Counter { return shm.CounterAt(b.base + uintptr(offset)) }

// queued is the CPUs' copy of the inbox word at offset.
func (b *sharedState) queued(offset int) *shm.Counter {
	return b.word(b.ranks*inboxSize(b.ranks) + offset)
}

func (b *sharedState) failureAck(rank int) *shm.Counter {
	return b.word(2*b.ranks*inboxSize(b.ranks) + rank*cacheLine)
}

// failed is set by any rank before it releases its waits. It lies beside rank 0's acknowledgement.
func (b *sharedState) failed() *shm.Counter { return b.word(2*b.ranks*inboxSize(b.ranks) + wordSize) }

func (b *sharedState) digest(rank int, call uint32) *atomic.Uint64 {
	offset := b.ranks*(2*inboxSize(b.ranks)+cacheLine) + (rank*recentCalls+int(call%recentCalls))*8
	return (*atomic.Uint64)(unsafe.Pointer(&driver.Bytes(b.base+uintptr(offset), 8)[0]))
}

func (b *sharedState) reset(rank int, count uint32) {
	size := inboxSize(b.ranks)
	for offset := rank * size; offset < (rank+1)*size; offset += wordSize {
		b.word(offset).Store(count)
		b.queued(offset).Store(count)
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
