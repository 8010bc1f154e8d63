// Graph capture, as far as other calls can break it.
#include "standin.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { NONE, ACTIVE, INVALIDATED };
static __thread int thread_mode = GLOBAL;

int check_captures(void) {
    int result = OK;
    for (Queue *q = queues; q && thread_mode == GLOBAL; q = q->next) {
        if (!q->capture || !q->global_capture) continue;
        q->capture = INVALIDATED;
        result = CAPTURE_UNSUPPORTED;
    }
    return result;
}

static int cuThreadExchangeStreamCaptureMode(int *mode) {
    ENTER(RESTORES);
    REQUIRE(*mode >= GLOBAL && *mode <= RELAXED, INVALID_VALUE);
    int before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return OK;
}
PROVIDE(cuThreadExchangeStreamCaptureMode, 10010)

static int cuStreamIsCapturing(void *stream, int *status) {
    ENTER_STREAM(q, stream, ANYWHERE);
    *status = q->capture;
    return OK;
}
PROVIDE(cuStreamIsCapturing, 10000)

static int cuStreamBeginCapture(void *stream, int mode) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE((uintptr_t)stream > 1 && q->capture == NONE, CAPTURE_UNSUPPORTED);
    q->capture = ACTIVE;
    q->global_capture = mode == GLOBAL;
    return OK;
}
OTHER_ABI(cuStreamBeginCapture, 10000)
PROVIDE(cuStreamBeginCapture, 10010)

static int cuStreamEndCapture(void *stream, Object **graph) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE(q->capture != NONE, INVALID_VALUE);
    *graph = q->capture == ACTIVE ? create(GRAPH, q->gpu, 0, 0) : NULL;
    q->capture = NONE;
    return *graph ? OK : CAPTURE_INVALIDATED;
}
PROVIDE(cuStreamEndCapture, 10000)

static int cuGraphDestroy(Object *graph) {
    ENTER(IN_CONTEXT);
    REQUIRE(by_handle(GRAPH, graph), INVALID_VALUE);
    destroy(graph);
    return OK;
}
PROVIDE(cuGraphDestroy, 10000)
