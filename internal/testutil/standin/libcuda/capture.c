// Graph capture, the calls that break it, and replay.
#include "standin.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { NONE, ACTIVE, INVALIDATED };
static __thread int thread_mode = GLOBAL;

int check_captures(void) {
    int result = OK;
    for (Queue *q = queues; q && thread_mode != RELAXED; q = q->next) {
        if (!q->capture || q->capture_mode == RELAXED) continue;
        if (q->capture_thread != &thread_mode && (q->capture_mode != GLOBAL || thread_mode != GLOBAL)) continue;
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

// The binding may ask this with any context or none, and must then cope with a refusal, which is what it gets here.
static int check_context(void *stream) {
    LOCKED;
    Object *o = (uintptr_t)stream > 2 ? by_handle(STREAM, stream) : NULL;
    if (!o || (current() && OWNED(o))) return OK;
    return current() && current()->fault ? current()->fault : INVALID_CONTEXT;
}

static int cuStreamIsCapturing(void *stream, int *status) {
    TRY(check_context(stream));
    ENTER_STREAM(q, stream, ANYWHERE);
    *status = q->capture;
    return OK;
}
PROVIDE(cuStreamIsCapturing, 10000)

static int cuStreamBeginCapture(void *stream, int mode) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE((uintptr_t)stream > 1 && q->capture == NONE, CAPTURE_UNSUPPORTED);
    q->capture = ACTIVE;
    q->capture_mode = mode, q->capture_thread = &thread_mode;
    q->captured = NULL, q->captured_end = &q->captured;
    return OK;
}
OTHER_ABI(cuStreamBeginCapture, 10000)
PROVIDE(cuStreamBeginCapture, 10010)

static void free_ops(Op *op) {
    for (Op *next; op; op = next) next = op->next, free(op);
}

static int cuStreamEndCapture(void *stream, Object **graph) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE(q->capture != NONE, INVALID_VALUE);
    REQUIRE(q->capture_mode == RELAXED || q->capture_thread == &thread_mode, INVALID_VALUE);
    *graph = q->capture == ACTIVE ? create(GRAPH, q->gpu, 0, 0) : NULL;
    if (*graph) (*graph)->graph.ops = q->captured;
    else free_ops(q->captured);
    q->capture = NONE;
    return *graph ? OK : CAPTURE_INVALIDATED;
}
PROVIDE(cuStreamEndCapture, 10000)

static int cuGraphDestroy(Object *graph) {
    ENTER(IN_CONTEXT);
    REQUIRE(by_handle(GRAPH, graph) && !graph->graph.executable, INVALID_VALUE);
    free_ops(graph->graph.ops);
    destroy(graph);
    return OK;
}
PROVIDE(cuGraphDestroy, 10000)

static int cuGraphInstantiateWithFlags(Object **exec, Object *graph, unsigned long long flags) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(by_handle(GRAPH, graph) && !graph->graph.executable && !flags, INVALID_VALUE);
    *exec = create(GRAPH, graph->gpu, 0, 0);
    (*exec)->graph.executable = true;
    Op **end = &(*exec)->graph.ops;
    for (Op *op = graph->graph.ops; op; op = op->next, end = &(*end)->next) *end = memcpy(malloc(sizeof *op), op, sizeof *op);
    return OK;
}
PROVIDE(cuGraphInstantiateWithFlags, 11040)

#define REQUIRE_EXECUTABLE(exec) REQUIRE(by_handle(GRAPH, exec) && OWNED(exec) && exec->graph.executable, INVALID_VALUE)

static bool follow_last_launch(Op *op) { return passed(op->mark); }

static int cuGraphLaunch(Object *exec, void *stream) {
    ENTER_STREAM(q, stream, UNSAFE);
    REQUIRE_EXECUTABLE(exec);
    REQUIRE(!q->capture, CAPTURE_UNSUPPORTED);
    for (Op *op = exec->graph.ops; op; op = op->next)
        REQUIRE((!op->dst || reachable(op->dst, op->size)) && (!op->src || reachable(op->src, op->size)), INVALID_VALUE);
    enqueue(q, (Op){.run = follow_last_launch, .mark = exec->graph.last_launch});
    for (Op *op = exec->graph.ops; op; op = op->next) {
        enqueue(q, *op);
        if (op->function) TRY(note_launch(op->function, q));
    }
    exec->graph.last_launch = end_of(q);
    return OK;
}
PROVIDE(cuGraphLaunch, 10000)

static int cuGraphExecDestroy(Object *exec) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE_EXECUTABLE(exec);
    free_ops(exec->graph.ops);
    destroy(exec);
    return OK;
}
PROVIDE(cuGraphExecDestroy, 10000)
