#include "textflag.h"

// func walk(stack *[maxFrames]uintptr, room int) int
//
// Each frame starts with its caller's frame pointer and then the return address. Assembly is never preempted, so the
// stack cannot move during the walk.
TEXT ·walk(SB), NOSPLIT|NOFRAME, $0-24
	MOVQ stack+0(FP), DI
	MOVQ room+8(FP), R8
	MOVQ (TLS), DX
	MOVQ 8(DX), DX // the top of the goroutine's stack, at an offset that runtime/cgo relies on too
	SUBQ $16, DX
	MOVQ SP, SI
	MOVQ BP, BX
	XORL AX, AX

next:
	// The chain ends with nil, or leaves the stack where C has called Go.
	CMPQ BX, SI
	JLS  done
	CMPQ BX, DX
	JHI  done
	CMPQ AX, R8
	JGE  done
	MOVQ 8(BX), CX
	MOVQ CX, (DI)(AX*8)
	INCQ AX
	MOVQ BX, SI
	MOVQ (BX), BX
	JMP  next

done:
	MOVQ AX, ret+16(FP)
	RET
