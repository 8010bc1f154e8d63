//go:build !race

#include "textflag.h"

// func release(held *uint32)
TEXT ·release(SB), NOSPLIT, $0-8
	MOVQ held+0(FP), AX
	MOVL $0, (AX)
	RET
