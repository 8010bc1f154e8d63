//go:build !race

#include "textflag.h"

// func copyNonTemporalAVX(dst, src *byte, size int)
TEXT ·copyNonTemporalAVX(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ size+16(FP), CX

next:
	VMOVDQU  (SI), Y0
	VMOVDQU  32(SI), Y1
	VMOVDQU  64(SI), Y2
	VMOVDQU  96(SI), Y3
	VMOVNTDQ Y0, (DI)
	VMOVNTDQ Y1, 32(DI)
	VMOVNTDQ Y2, 64(DI)
	VMOVNTDQ Y3, 96(DI)
	ADDQ     $128, SI
	ADDQ     $128, DI
	SUBQ     $128, CX
	JNZ      next

	// These stores are unordered, and the device must see them all.
	SFENCE
	VZEROUPPER
	RET

// A prefetch past the end of the source is harmless: it never faults.
#define LOAD(page, low, high) \
	VMOVDQU    (page*4096)(SI), low;     \
	VMOVDQU    (page*4096+32)(SI), high; \
	PREFETCHT1 ((page+4)*4096)(SI)

#define STORE(page, low, high, store) \
	store low, (page*4096)(DI); \
	store high, (page*4096+32)(DI)

#define INTERLEAVE(store) \
pages:                    \
	MOVQ $64, DX;            \
lines:                    \
	LOAD(0, Y0, Y1);         \
	LOAD(1, Y2, Y3);         \
	LOAD(2, Y4, Y5);         \
	LOAD(3, Y6, Y7);         \
	STORE(0, Y0, Y1, store); \
	STORE(1, Y2, Y3, store); \
	STORE(2, Y4, Y5, store); \
	STORE(3, Y6, Y7, store); \
	ADDQ $64, SI;            \
	ADDQ $64, DI;            \
	DECQ DX;                 \
	JNZ  lines;              \
	ADDQ $12288, SI;         \
	ADDQ $12288, DI;         \
	SUBQ $16384, CX;         \
	JNZ  pages;              \
	VZEROUPPER

// func copyInterleaved(dst, src *byte, size int)
TEXT ·copyInterleaved(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ size+16(FP), CX
	INTERLEAVE(VMOVDQU)
	RET

// func copyInterleavedNonTemporal(dst, src *byte, size int)
TEXT ·copyInterleavedNonTemporal(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ size+16(FP), CX
	INTERLEAVE(VMOVNTDQ)
	SFENCE
	RET
