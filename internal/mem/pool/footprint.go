package pool

import "math/bits"

// stripeBits makes a stripe of addresses as large as the usual page.
const stripeBits = 21

// footprint covers some ranges of addresses in constant space, and may cover more. It is the addresses between from
// and to that lie in a marked stripe. Stripes that are 64 apart share a bit.
type footprint struct {
	from, to uintptr
	stripes  uint64
}

// add takes a range that is not empty. It has no branch, since every warm free of a used block comes here.
func (f *footprint) add(from, to uintptr) {
	first, last := from>>stripeBits, (to-1)>>stripeBits
	f.from, f.to = min(f.from, from), max(f.to, to)
	f.stripes |= bits.RotateLeft64(2<<(last-first)-1, int(first%64))
}

// next is the first run of covered addresses in a range. If there is none, start is not below end.
func (f *footprint) next(from, to uintptr) (start, end uintptr) {
	from, to = max(from, f.from), min(to, f.to)
	stripe := from >> stripeBits
	ahead := bits.RotateLeft64(f.stripes, -int(stripe%64))
	if ahead == 0 {
		return to, to
	}
	skipped := bits.TrailingZeros64(ahead)
	first, count := stripe+uintptr(skipped), bits.TrailingZeros64(^bits.RotateLeft64(ahead, -skipped))
	if count == 64 {
		return from, to
	}
	return max(from, first<<stripeBits), min(to, (first+uintptr(count))<<stripeBits)
}
