// Graph capture, the calls that break it, and replay.
#include "standin.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { NONE, ACTIVE, INVALIDATED };
static __thread int thread_mode = GLOBAL;

struct Capture {
    int status, mode, branches;
    uint64_t id;
    const void *thread;
    Op *ops, **end; // of all branches, in the order of their capture, which is one that a launch may take
    Frontier all;
};

static int invalidate(Capture *c, int result) {
    if (c) c->status = INVALIDATED;
    return result;
}

int check_captures(void) {
    int result = OK;
    for (Queue *q = queues; q && thread_mode != RELAXED; q = q->next) {
        Capture *c = q->capture;
        if (!c || c->mode == RELAXED) continue;
        if (c->thread != &thread_mode && (c->mode != GLOBAL || thread_mode != GLOBAL)) continue;
        result = invalidate(c, CAPTURE_UNSUPPORTED);
    }
    return result;
}

// CuPy's streams are blocking by default. Ours never are, so cuStreamCreateWithPriority refuses to make one.
EXPORT void standin_make_blocking(Object *stream) {
    LOCKED;
    stream->stream.queue->blocking = true;
}

int check_implicit(const void *stream, bool breaks) {
    for (Queue *q = queues; q && (uintptr_t)stream <= 1; q = q->next)
        if (q->blocking && q->capture && q->gpu == current()->gpu) return invalidate(breaks ? q->capture : NULL, CAPTURE_IMPLICIT);
    return OK;
}

int check_uncaptured(Object *event) { return event->event.captured ? invalidate(event->event.capture, CAPTURED_EVENT) : OK; }

static int add_branch(Capture *c, Queue *q) {
    REQUIRE(c->branches < MAX_BRANCHES, NOT_SUPPORTED);
    q->capture = c, q->branch = c->branches++, q->follows = (Frontier){0};
    return OK;
}

void capture_op(Queue *q, Op *op) {
    Capture *c = q->capture;
    *c->end = op;
    c->end = &op->next;
    q->follows.ops[q->branch] = ++c->all.ops[q->branch];
}

int capture_record(Queue *q, Object *event) {
    if (q->capture->status == INVALIDATED) return CAPTURE_INVALIDATED;
    event->event.captured = true, event->event.capture = q->capture;
    event->event.follows = q->follows, event->event.mark = (Mark){0};
    return OK;
}

// Takes a queue that is capturing, or an event that is captured.
int capture_wait(Queue *q, Object *event) {
    Capture *c = event->event.capture;
    if (!event->event.captured) return invalidate(q->capture, CAPTURE_ISOLATION);
    if (!c) return invalidate(q->capture, CAPTURED_EVENT);
    if (q->capture && q->capture != c) return invalidate(q->capture, invalidate(c, CAPTURE_MERGE));
    if (c->status == INVALIDATED) return CAPTURE_INVALIDATED;
    if (!q->capture) TRY(add_branch(c, q));
    for (int i = 0; i < c->branches; i++)
        if (q->follows.ops[i] < event->event.follows.ops[i]) q->follows.ops[i] = event->event.follows.ops[i];
    return OK;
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
    ENTER_STREAM(q, stream, ASKS);
    *status = q->capture ? q->capture->status : NONE;
    return OK;
}
PROVIDE(cuStreamIsCapturing, 10000)

static int cuStreamGetCaptureInfo(void *stream, int *status, uint64_t *id, void *graph, void *nodes, void *count) {
    ENTER_STREAM(q, stream, ASKS);
    REQUIRE(!graph && !nodes && !count, NOT_SUPPORTED);
    *status = q->capture ? q->capture->status : NONE;
    if (*status == ACTIVE) *id = q->capture->id;
    return OK;
}
OTHER_ABI(cuStreamGetCaptureInfo, 10010)
PROVIDE(cuStreamGetCaptureInfo, 11030)
OTHER_ABI(cuStreamGetCaptureInfo, 12030)

static int cuStreamBeginCapture(void *stream, int mode) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE((uintptr_t)stream > 1 && !q->capture, CAPTURE_UNSUPPORTED);
    static uint64_t captures;
    Capture *c = malloc(sizeof *c);
    *c = (Capture){.status = ACTIVE, .mode = mode, .id = ++captures, .thread = &thread_mode, .end = &c->ops};
    return add_branch(c, q);
}
OTHER_ABI(cuStreamBeginCapture, 10000)
PROVIDE(cuStreamBeginCapture, 10010)

static void count_guests(Op *op, int change) {
    for (; op; op = op->next)
        if (op->guest) op->guest->graphs += change;
}

static void free_ops(Op *op) {
    count_guests(op, -1);
    for (Op *next; op; op = next) next = op->next, free(op);
}

static int cuStreamEndCapture(void *stream, Object **graph) {
    ENTER_STREAM(q, stream, ANYWHERE);
    Capture *c = q->capture;
    REQUIRE(c, INVALID_VALUE);
    REQUIRE(c->mode == RELAXED || c->thread == &thread_mode, INVALID_VALUE);
    *graph = NULL;
    if (q->branch) return invalidate(c, CAPTURE_UNMATCHED);
    int result = c->status == INVALIDATED ? CAPTURE_INVALIDATED : memcmp(&q->follows, &c->all, sizeof c->all) ? CAPTURE_UNJOINED : OK;
    if (result) free_ops(c->ops);
    else (*graph = create(GRAPH, q->gpu, 0, 0))->graph.ops = c->ops;
    for (Queue *other = queues; other; other = other->next)
        if (other->capture == c) other->capture = NULL;
    EACH(o, EVENT) if (o->event.capture == c) o->event.capture = NULL;
    free(c);
    return result;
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
    count_guests(graph->graph.ops, 1);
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
        if (op->guest) op->value = op->guest->launch(op->guest);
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
