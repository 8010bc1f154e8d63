#include "textflag.h"

// func full()
TEXT ·full(SB), NOSPLIT, $0-0
	DSB $15 // SY: the whole system, devices included
	RET
