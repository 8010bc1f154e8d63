// Groups that a graph has captured, and their replays.
#include "standin.h"

// The driver calls these two under its lock, so they cannot take ours. A replay takes its turn among the direct launches.
static uint32_t number_replay(Captured *group) { return ++group->comm->launches; }

static bool run_replay(Captured *group, uint32_t n) {
    Comm *c = group->comm;
    if (__atomic_load_n(&c->flags->retired, __ATOMIC_SEQ_CST) != n - 1) return false;
    if (c->flags->started != n) {
        c->replaying = group;
        __atomic_store_n(&c->flags->started, n, __ATOMIC_SEQ_CST);
    }
    if (!c->dead && __atomic_load_n(&c->flags->done, __ATOMIC_SEQ_CST) < n) return false;
    __atomic_store_n(&c->flags->retired, n, __ATOMIC_SEQ_CST);
    return true;
}

bool capture_group(Comm *c) {
    Captured *group = malloc(sizeof *group);
    *group = (Captured){.launch = number_replay, .run = run_replay, .next = c->captured, .comm = c, .ops = c->capturing};
    c->captured = group, c->capturing = NULL;
    if (cuda.capture(c->stream, group)) c->state = CUDA_ERROR;
    return true;
}

void admit_launch(Comm *c) {
    uint32_t started = __atomic_load_n(&c->flags->started, __ATOMIC_SEQ_CST);
    if (started == c->admitted) return;
    c->admitted = started;
    Op **link = &c->ops; // All that is there was queued later.
    for (Op *op = c->replaying ? c->replaying->ops : NULL; op; op = op->next) {
        Op *copy = malloc(sizeof *op);
        *copy = *op;
        copy->launch = started, copy->next = *link;
        *link = copy, link = &copy->next;
    }
    c->replaying = NULL;
}

bool in_a_graph(const Comm *c, uintptr_t addr, size_t size) {
    for (Captured *group = c->captured; group; group = group->next)
        for (Op *op = group->ops; op && group->graphs; op = op->next)
            if ((uintptr_t)op->src - addr < size || (uintptr_t)op->dst - addr < size) return true;
    return false;
}

// NCCL registers a captured operation's buffers by itself, unless a variable forbids it, and sees only their first page.
bool safe_to_capture(const void *buffer) {
    static int registers = -1;
    if (registers < 0) registers = atoi(getenv("NCCL_GRAPH_REGISTER") ?: "1");
    Facts memory;
    cuda.facts((uintptr_t)buffer, &memory);
    return !registers || (!memory.pooled && !memory.mapped);
}
