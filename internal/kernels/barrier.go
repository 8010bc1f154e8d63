package kernels

import (
	"sync/atomic"
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/shm"
	"github.com/gpumem/gpumem/internal/sys/spin"
)

// barrier.cuh has the same numbers.
const (
	// MostBlocks bounds the grid of a kernel with a Barrier. That many fill an NVLink, and leave most of a GPU free.
	MostBlocks    = 32
	entriesOffset = 128
	digestBits    = 16
	warpSize      = 32
	flagSize      = 8
)

// Barrier makes a kernel wait for the other ranks' before it touches their memory, and again before it ends. All the
// ranks' kernels must run at the same time, and have grids of one size. The zero value makes it wait for nothing.
//
// Each rank has an area, which starts as zeros and which only it waits on:
//
//   - A count of tickets, from which each kernel learns its number, the epoch. No count is an argument, so a graph can
//     replay the kernel. Two kernels of one rank must not use an area at once.
//   - Two rows of entry flags, for even and odd epochs, with a cell for each rank. A flag is the epoch and a digest of
//     the call. A rank can be one epoch ahead and no more, so no flag is overwritten before it has been read.
//   - A row of exit flags for each block of the grid. A block waits only for the block of the same index on each rank.
type Barrier struct {
	Area         uintptr // rank 0's
	Stride, Rank int
	// Alarm is a 32-bit word. Once that is not 0, every wait ends, and the kernel's work may be undone or half done.
	Alarm uintptr
	// Report is a 32-bit word that the kernel sets, instead of doing its work, if a rank's digest differs. If it is 0, the
	// kernel then waits for the alarm.
	Report uintptr
	Digest uint16
	// Fatal makes the kernel fault in both those cases, which loses the device.
	Fatal bool
}

const barrierParams = 7

// AreaSize is the bytes of one rank's area.
func AreaSize(ranks int) int { return entriesOffset + (2+MostBlocks)*ranks*flagSize }

// Barrier is a kernel that does nothing but wait for the others to begin.
func (c *Collectives) Barrier(ranks int, b Barrier) Call {
	call := Call{Kernel: c.barrier, Shape: driver.Line(1, warpSize)}
	call.add(uint64(ranks))
	b.addTo(&call)
	return call
}

func (b Barrier) addTo(c *Call) {
	c.add(uint64(b.Area), uint64(b.Stride), uint64(b.Rank), uint64(b.Alarm), uint64(b.Report), uint64(b.Digest), wordOf(b.Fatal))
}

func barrierTwin(args *driver.Args) {
	r := argReader{args: args}
	readBarrier(&r, r.int()).enter()
}

// twinBarrier takes the part of a grid of one block.
type twinBarrier struct {
	Barrier
	ranks int
	epoch uint64
}

func readBarrier(r *argReader, ranks int) *twinBarrier {
	return &twinBarrier{ranks: ranks, Barrier: Barrier{r.addr(), r.int(), r.int(), r.addr(), r.addr(), uint16(r.word()), r.word() != 0}}
}

func (b *twinBarrier) word(owner, offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&driver.Bytes(b.Area+uintptr(owner*b.Stride+offset), flagSize)[0]))
}

// exchange posts a flag in a row of every area, and waits for the others' of this epoch. It reports whether they are equal.
func (b *twinBarrier) exchange(row int, flag uint64, epochShift int) (equal bool) {
	cell := func(owner, writer int) *atomic.Uint64 {
		return b.word(owner, entriesOffset+(row*b.ranks+writer)*flagSize)
	}
	for peer := range b.ranks {
		if peer != b.Rank {
			cell(peer, b.Rank).Store(flag)
		}
	}
	equal = true
	for peer := range b.ranks {
		var seen uint64 // After an alarm the peer may run ahead, so a second look could find another flag.
		arrived := func() bool {
			seen = cell(b.Rank, peer).Load()
			return seen>>epochShift == b.epoch
		}
		switch {
		case peer == b.Rank:
		case !spinUntil(b.Alarm, arrived):
			equal = false
		case seen != flag:
			equal = false
			b.reportMismatch()
		}
	}
	if !equal && b.Fatal {
		trap()
	}
	return equal
}

func (b *twinBarrier) reportMismatch() {
	if b.Report == 0 {
		spinUntil(b.Alarm, func() bool { return false })
	} else {
		shm.CounterAt(b.Report).Store(1)
	}
}

func (b *twinBarrier) enter() bool {
	if b.Area == 0 {
		return true
	}
	b.epoch = b.word(b.Rank, 0).Add(MostBlocks) / MostBlocks
	return b.exchange(int(b.epoch%2), b.epoch<<digestBits|uint64(b.Digest), digestBits)
}

func (b *twinBarrier) leave() {
	if b.Area != 0 {
		b.exchange(2, b.epoch, 0)
	}
}

// spinUntil reports false if the alarm was raised first.
func spinUntil(alarm uintptr, done func() bool) bool {
	for waits := 0; !done(); waits++ {
		if shm.CounterAt(alarm).Load() != 0 {
			return false
		}
		spin.BackOff(waits)
	}
	return true
}

// trap makes a memory fault, as a twin that strays would. No process maps the address.
func trap() { driver.Bytes(^uintptr(0)&^0xffff, 1)[0] = 1 }
