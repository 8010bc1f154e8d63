// Streams and events.
#include "standin.h"
#include <time.h>

// Returns null unless the handle is a stream of the current context.
Queue *queue_of(const void *stream) {
    static Queue *legacy[MAX_GPUS];
    int gpu = current()->gpu;
    if ((uintptr_t)stream <= 1) return legacy[gpu] ?: (legacy[gpu] = new_queue(gpu, 0));
    Object *o = by_handle(STREAM, stream);
    return OWNED(o) ? o->stream.queue : NULL;
}

static int cuStreamCreateWithPriority(Object **stream, unsigned flags, int priority) {
    enum { NON_BLOCKING = 1, GREATEST = -5 };
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(flags == NON_BLOCKING, INVALID_VALUE);
    *stream = create(STREAM, current()->gpu, 0, 0);
    (*stream)->stream.queue = new_queue(current()->gpu, priority > 0 ? 0 : priority < GREATEST ? GREATEST : priority);
    return OK;
}
PROVIDE(cuStreamCreateWithPriority, 5050)

static int cuStreamDestroy(Object *stream) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(by_handle(STREAM, stream) && OWNED(stream), INVALID_HANDLE);
    destroy(stream);
    return OK;
}
OTHER_ABI(cuStreamDestroy, 2000)
PROVIDE(cuStreamDestroy, 4000)

static int cuStreamGetCtx(Object *stream, Context **out) {
    ENTER(IN_CONTEXT);
    if ((uintptr_t)stream > 2 && !by_handle(STREAM, stream)) return INVALID_HANDLE;
    *out = (uintptr_t)stream <= 2 ? current() : &contexts[stream->gpu];
    return OK;
}
PROVIDE(cuStreamGetCtx, 9020)
OTHER_ABI(cuStreamGetCtx, 12050)

static int cuStreamGetId(void *stream, uint64_t *id) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE(!q->capture, CAPTURE_UNSUPPORTED);
    *id = q->id;
    return OK;
}
PROVIDE(cuStreamGetId, 12000)

static int cuStreamGetPriority(void *stream, int *priority) {
    ENTER_STREAM(q, stream, ANYWHERE);
    *priority = q->priority;
    return OK;
}
PROVIDE(cuStreamGetPriority, 5050)

static int cuStreamQuery(void *stream) {
    ENTER_STREAM(q, stream, UNSAFE);
    REQUIRE(!q->capture, CAPTURE_UNSUPPORTED);
    return q->first ? NOT_READY : OK;
}
PROVIDE(cuStreamQuery, 2000)

static bool wait_for_mark(Op *op) { return passed(op->mark); }

static int cuStreamWaitEvent(void *stream, Object *event, unsigned flags) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE(by_handle(EVENT, event) && !flags, INVALID_HANDLE);
    if (event->event.captured && (uintptr_t)stream <= 1) return check_uncaptured(event), CAPTURE_IMPLICIT;
    if (q->capture || event->event.captured) return capture_wait(q, event);
    enqueue(q, (Op){.run = wait_for_mark, .mark = event->event.mark});
    return OK;
}
PROVIDE(cuStreamWaitEvent, 3020)

static int cuEventCreate(Object **event, unsigned flags) {
    enum { DISABLE_TIMING = 2 };
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(!(flags & ~DISABLE_TIMING), INVALID_VALUE);
    *event = create(EVENT, current()->gpu, 0, 0);
    (*event)->event.timing = !flags;
    return OK;
}
PROVIDE(cuEventCreate, 2000)

#define REQUIRE_EVENT(e) REQUIRE(by_handle(EVENT, e) && OWNED(e), INVALID_HANDLE)

static int cuEventDestroy(Object *event) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE_EVENT(event);
    destroy(event);
    return OK;
}
OTHER_ABI(cuEventDestroy, 2000)
PROVIDE(cuEventDestroy, 4000)

static bool stamp(Op *op) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    EACH(o, EVENT) if (o->event.mark.queue == op->mark.queue && o->event.mark.count == op->mark.count)
        o->event.ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return true;
}

static int cuEventRecord(Object *event, void *stream) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE_EVENT(event);
    if (q->capture) return capture_record(q, event);
    event->event.captured = false, event->event.capture = NULL;
    event->event.mark = (Mark){q, q->queued + 1};
    enqueue(q, (Op){.run = stamp, .mark = event->event.mark});
    return OK;
}
PROVIDE(cuEventRecord, 2000)

static int cuEventQuery(Object *event) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE_EVENT(event);
    TRY(check_uncaptured(event));
    return passed(event->event.mark) ? OK : NOT_READY;
}
PROVIDE(cuEventQuery, 2000)

// The binding synchronises only with events that are done, so one that would block is an error here.
static int cuEventSynchronize(Object *event) { return cuEventQuery(event); }
PROVIDE(cuEventSynchronize, 2000)

static int cuEventElapsedTime(float *ms, Object *start, Object *end) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE_EVENT(start);
    REQUIRE_EVENT(end);
    TRY(check_uncaptured(start));
    TRY(check_uncaptured(end));
    if (!start->event.timing || !end->event.timing || !start->event.mark.queue || !end->event.mark.queue) return INVALID_HANDLE;
    if (!passed(start->event.mark) || !passed(end->event.mark)) return NOT_READY;
    *ms = end->event.ms - start->event.ms;
    return OK;
}
PROVIDE(cuEventElapsedTime, 2000)
OTHER_ABI(cuEventElapsedTime, 12080)
