//go:build !race

package transfer

import "golang.org/x/sys/cpu"

// A core's prefetcher stops at the end of each page, so a long copy is quicker if it reads four pages side by side
// and asks for the next four.
const interleaveSize = 4 * 4096

// copyNonTemporal is copy with stores that bypass the caches. dst starts at a multiple of 64.
func copyNonTemporal(dst, src []byte) {
	const stride = 128
	if bulk := vectorBytes(dst, src, stride); bulk > 0 {
		copyNonTemporalAVX(&dst[0], &src[0], bulk)
		dst, src = dst[bulk:], src[bulk:]
	}
	copy(dst, src)
}

// copyCold is copy for a source that is in no cache. Its stores may bypass the caches.
func copyCold(dst, src []byte, bypass bool) {
	head := copy(dst[:min(len(dst), int(-addrOf(dst)%alignment))], src)
	dst, src = dst[head:], src[head:]
	bulk := vectorBytes(dst, src, interleaveSize)
	switch {
	case bulk == 0:
	case bypass:
		copyInterleavedNonTemporal(&dst[0], &src[0], bulk)
	default:
		copyInterleaved(&dst[0], &src[0], bulk)
	}
	copy(dst[bulk:], src[bulk:])
}

// vectorBytes is how many bytes the assembly can copy: a multiple of stride, or none without AVX.
func vectorBytes(dst, src []byte, stride int) int {
	if !cpu.X86.HasAVX {
		return 0
	}
	return min(len(dst), len(src)) / stride * stride
}

//go:noescape
func copyNonTemporalAVX(dst, src *byte, size int)

//go:noescape
func copyInterleaved(dst, src *byte, size int)

//go:noescape
func copyInterleavedNonTemporal(dst, src *byte, size int)
