// Captures the work of another stand-in library. These calls are not counted and cannot be made to fail.
#include "standin.h"

EXPORT bool standin_capturing(void *stream) {
    LOCKED;
    Queue *q = queue_of(stream);
    return q && q->capture;
}

static bool run_guest(Op *op) { return op->guest->run(op->guest, op->value); }

EXPORT int standin_capture_guest(void *stream, Guest *guest) {
    LOCKED;
    Queue *q = queue_of(stream);
    REQUIRE(q && q->capture, INVALID_VALUE);
    guest->graphs++;
    enqueue(q, (Op){.run = run_guest, .guest = guest});
    return OK;
}
