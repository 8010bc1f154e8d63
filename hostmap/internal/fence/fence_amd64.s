#include "textflag.h"

// func full()
TEXT ·full(SB), NOSPLIT, $0-0
	MFENCE
	RET
