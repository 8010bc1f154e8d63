// Allocation and registration.
#include "standin.h"

Range *allocations;

static Range *push(Range **list, uintptr_t addr, size_t size, bool window) {
    Range *r = malloc(sizeof *r);
    *r = (Range){*list, addr, size, window};
    return *list = r;
}

static Range **overlapping(Range **list, uintptr_t addr, size_t size) {
    for (; *list; list = &(*list)->next)
        if (addr < (*list)->addr + (*list)->size && (*list)->addr < addr + size) return list;
    return NULL;
}

EXPORT int ncclMemAlloc(uintptr_t *out, size_t size) {
    LOCKED;
    REQUIRE(current_context() && size > 0);
    MAY_FAIL;
    if (cuda.alloc(out, size)) return CUDA_ERROR;
    push(&allocations, *out, size, false);
    return OK;
}

EXPORT int ncclMemFree(uintptr_t addr) {
    LOCKED;
    Range **found = overlapping(&allocations, addr, 1);
    REQUIRE(current_context() && found && (*found)->addr == addr);
    for (Comm *c = comms; c; c = c->next) REQUIRE(c->dead || !overlapping(&c->registered, addr, (*found)->size));
    *found = (*found)->next;
    return cuda.free(addr) ? CUDA_ERROR : OK;
}

EXPORT int ncclCommRegister(Comm *c, uintptr_t addr, size_t size, Range **out) {
    ENTER_IDLE(c);
    REQUIRE(addr && size && !overlapping(&c->registered, addr, size));
    // NCCL accepts anything here. Later it exports the one page that holds the start, and has its peers map that.
    Facts memory;
    cuda.facts(addr, &memory);
    REQUIRE(!memory.pooled && (!memory.mapped || (memory.exportable && addr + size <= memory.end)));
    MAY_FAIL;
    *out = push(&c->registered, addr, size, false);
    return OK;
}

static int deregister(Comm *c, Range *r, bool window) {
    ENTER_IDLE(c);
    Range **found = overlapping(&c->registered, r->addr, r->size);
    REQUIRE(found && *found == r && r->window == window && !in_a_graph(c, r->addr, r->size));
    for (Op *op = c->ops; op; op = op->next)
        REQUIRE((uintptr_t)op->src - r->addr >= r->size && (uintptr_t)op->dst - r->addr >= r->size);
    MAY_FAIL;
    *found = r->next;
    return OK;
}

EXPORT int ncclCommDeregister(Comm *c, Range *r) { return deregister(c, r, false); }

#if VERSION >= 22700
static bool make_window(Comm *c) {
    for (int rank = 0; rank < c->world->size; rank++)
        if (c->world->ranks[rank]->windows < c->windows) return false;
    bool refused = NO_WINDOW_ON >> c->rank & 1;
    *c->window_out = refused ? 0 : (uintptr_t)c->registered;
    if (refused) c->registered = c->registered->next;
    return true;
}

EXPORT int ncclCommWindowRegister(Comm *c, uintptr_t addr, size_t size, uintptr_t *out, int flags) {
    enum { SYMMETRIC = 1 };
    ENTER_IDLE(c);
    Range **home = overlapping(&allocations, addr, size);
    REQUIRE(home && (addr - (*home)->addr) % 4096 == 0 && flags == SYMMETRIC && !overlapping(&c->registered, addr, size));
    // A rank finds its peers' windows by its own offset, and lays out their regions by the size of its own.
    c->window_offset = addr - (*home)->addr, c->window_region = (*home)->size;
    for (int rank = 0; rank < c->world->size; rank++) {
        Comm *peer = c->world->ranks[rank];
        REQUIRE(peer->windows <= c->windows || (peer->window_offset == c->window_offset && peer->window_region == c->window_region));
    }
    MAY_FAIL;
    push(&c->registered, addr, size, true);
    c->windows++;
    c->window_out = out;
    return start_job(c, make_window);
}

EXPORT int ncclCommWindowDeregister(Comm *c, Range *r) { return deregister(c, r, true); }
#endif
