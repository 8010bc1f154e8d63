package trace

import "github.com/gpumem/gpumem/internal/format/bytesize"

const (
	stampSize = 8
	stampPage = bytesize.GPUPage
)

// A stamp is a few known bytes that the verifier writes into a block, and reads back before the block is freed.
// A stampRun is count stamps, a page apart, which one strided copy can move.
type stampRun struct {
	offset int // of the first, in the block
	width  int // of each; less than stampSize only in a tiny block
	count  int
}

// appendRuns lays out the stamps of a block: its head, each page boundary inside it, and its tail. They never overlap;
// a boundary that has none of its own lies in the head or the tail, or less than a stamp before the tail.
func appendRuns(runs []stampRun, address uintptr, size, mostPerRun int) []stampRun {
	runs = append(runs, stampRun{width: min(size, stampSize), count: 1})
	if size <= stampSize {
		return runs
	}
	tail := max(size-stampSize, stampSize)
	boundary := bytesize.RoundUp(int(address)+stampSize, stampPage) - int(address)
	for boundary+stampSize <= tail {
		// A strided copy needs whole pages, so the last boundary usually goes by itself.
		count := max(1, min((size-boundary)/stampPage, mostPerRun))
		runs = append(runs, stampRun{offset: boundary, width: stampSize, count: count})
		boundary += count * stampPage
	}
	return append(runs, stampRun{offset: tail, width: size - tail, count: 1})
}

// stampValue differs for every event at one offset, and for every offset in one block. Its low byte, which is all that
// the smallest block holds, repeats only every 256 events.
func stampValue(event, offset int) uint64 {
	const oddA, oddB = 0x9e3779b97f4a7c15, 0xbf58476d1ce4e5b9
	return uint64(event+1)*oddA + uint64(offset)*oddB
}
