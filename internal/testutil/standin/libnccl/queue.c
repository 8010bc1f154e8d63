// Groups of operations, and their launch on a stream.
#include "standin.h"

__thread int group_depth;
static __thread Comm *group_comm;
static __thread int group_error;

EXPORT int ncclGroupStart(void) {
    LOCKED;
    MAY_FAIL;
    group_depth++;
    return OK;
}

static bool launch(Comm *c) {
    enum { WAIT = 1, WRITE = 2 };
    uint32_t n = c->launches + 1;
    struct { int operation; uint32_t *addr, value, upper; unsigned flags; uint64_t rest[2]; } steps[] = {
        {WAIT, &c->flags->retired, n - 1}, {WRITE, &c->flags->started, n}, {WAIT, &c->flags->done, n}, {WRITE, &c->flags->retired, n},
    };
    if (cuda.mem_ops(c->stream, 4, steps, 0)) c->state = CUDA_ERROR;
    else c->launches = n;
    return true;
}

EXPORT int ncclGroupEnd(void) {
    LOCKED;
    REQUIRE(group_depth > 0);
    if (--group_depth) return OK;
    Comm *c = group_comm;
    int error = group_error;
    group_comm = NULL;
    group_error = OK;
    if (error || !c) return error;
    MAY_FAIL;
    return start_job(c, c->capturing ? capture_group : launch);
}

// Before 2.23, ranks of one process write straight into each other's buffers, unless a variable forbids it. NCCL reads
// that once.
static bool peers_can_reach(const Comm *c, const void *buffer) {
    static int direct = -1;
    if (direct < 0) direct = VERSION < 22300 && !atoi(getenv("NCCL_P2P_DIRECT_DISABLE") ?: "0");
    if (!direct) return true;
    Facts memory;
    cuda.facts((uintptr_t)buffer, &memory);
    return c->world->size == 1 || (!memory.pooled && (!memory.mapped || __builtin_popcount(memory.open_to) >= c->world->size));
}

static int add(Comm *c, void *stream, Op op) {
    enum { FIRST_FLOAT8 = 10 };
    ENTER_IDLE(c);
    REQUIRE(group_depth > 0 && (!group_comm || (group_comm == c && c->stream == stream)));
    REQUIRE(op.count > 0 && width_of(op.type) && op.reduction >= 0 && op.reduction <= 4 && op.peer >= 0 && op.peer < c->world->size);
    REQUIRE((op.src || op.kind == RECV) && (op.dst || op.kind == SEND));
    REQUIRE(op.type < FIRST_FLOAT8 || (VERSION >= 22400 && !BEFORE_HOPPER));
    REQUIRE(peers_can_reach(c, op.src) && peers_can_reach(c, op.dst));
    op.captured = cuda.capturing(stream);
    REQUIRE(!op.captured || (safe_to_capture(op.src) && safe_to_capture(op.dst)));
    if (fails_now()) return group_error = SYSTEM_ERROR;
    Op **last = op.captured ? &c->capturing : &c->ops;
    while (*last) last = &(*last)->next;
    op.launch = c->launches + 1;
    *(*last = malloc(sizeof op)) = op;
    group_comm = c;
    c->stream = stream;
    return OK;
}

EXPORT int ncclAllReduce(const void *src, void *dst, size_t count, int type, int reduction, Comm *c, void *stream) {
    return add(c, stream, (Op){NULL, ALL_REDUCE, src, dst, count, type, reduction});
}

EXPORT int ncclReduceScatter(const void *src, void *dst, size_t count, int type, int reduction, Comm *c, void *stream) {
    return add(c, stream, (Op){NULL, REDUCE_SCATTER, src, dst, count, type, reduction});
}

EXPORT int ncclAllGather(const void *src, void *dst, size_t count, int type, Comm *c, void *stream) {
    return add(c, stream, (Op){NULL, ALL_GATHER, src, dst, count, type});
}

EXPORT int ncclBroadcast(const void *src, void *dst, size_t count, int type, int root, Comm *c, void *stream) {
    return add(c, stream, (Op){NULL, BROADCAST, src, dst, count, type, .peer = root});
}

EXPORT int ncclSend(const void *src, size_t count, int type, int peer, Comm *c, void *stream) {
    return add(c, stream, (Op){NULL, SEND, src, NULL, count, type, .peer = peer});
}

EXPORT int ncclRecv(void *dst, size_t count, int type, int peer, Comm *c, void *stream) {
    return add(c, stream, (Op){NULL, RECV, NULL, dst, count, type, .peer = peer});
}

EXPORT int ncclCommUserRank(Comm *c, int *out) {
    ENTER_IDLE(c);
    *out = c->rank;
    return OK;
}
