// Copies between GPUs. One that the real driver would stage without saying so is a violation here.
#include "standin.h"

enum { LINKED, UNLINKED, LOSSY };
static long link_kind;
static bool enabled[MAX_GPUS][MAX_GPUS];

EXPORT void standin_set_link(const char *unused, long kind) {
    LOCKED;
    (void)unused;
    link_kind = kind;
}

static int cuDeviceCanAccessPeer(int *can, int gpu, int peer) {
    ENTER(ANYWHERE);
    REQUIRE(gpu >= 0 && gpu < gpus && peer >= 0 && peer < gpus, INVALID_DEVICE);
    *can = gpu != peer && link_kind != UNLINKED;
    return OK;
}
PROVIDE(cuDeviceCanAccessPeer, 4000)

static int cuCtxEnablePeerAccess(Context *peer, unsigned flags) {
    enum { ALREADY_ENABLED = 704 };
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(peer && peer->retained && peer != current() && !flags && link_kind != UNLINKED, INVALID_CONTEXT);
    if (enabled[current()->gpu][peer->gpu]) return ALREADY_ENABLED;
    enabled[current()->gpu][peer->gpu] = true;
    return OK;
}
PROVIDE(cuCtxEnablePeerAccess, 4000)

int grant_to_peer(uintptr_t addr, size_t size, int gpu, bool writable) {
    REQUIRE(gpu >= 0 && gpu < gpus && link_kind != UNLINKED, INVALID_DEVICE);
    // Not the driver's rule: memory that was shared for reading must not become writable through another GPU.
    EACH(o, MAPPING) REQUIRE(!(writable && o->mapping.read_only && overlaps(addr, size, o->addr, o->size)), INVALID_VALUE);
    EACH(o, MAPPING) if (overlaps(addr, size, o->addr, o->size)) o->mapping.peers |= 1u << gpu;
    return OK;
}

static bool open_to(const Object *o, int gpu) { return gpu == o->gpu ? o->mapping.granted : o->mapping.peers >> gpu & 1; }

static int cuMemGetAccess(uint64_t *flags, const Location *location, uintptr_t addr) {
    ENTER(IN_CONTEXT);
    Object *o = by_address(MAPPING, addr);
    REQUIRE(o && location->type == 1, INVALID_VALUE);
    *flags = !open_to(o, location->id) ? 0 : o->mapping.read_only ? 1 : 3;
    return OK;
}
PROVIDE(cuMemGetAccess, 10020)

static Object *gpu_memory_at(uintptr_t addr) {
    return by_address(MAPPING, addr) ?: by_address(GPU_BLOCK, addr) ?: by_address(POOL_BLOCK, addr);
}

static int cuMemGetAddressRange(uintptr_t *base, size_t *size, uintptr_t addr) {
    ENTER(IN_CONTEXT);
    Object *o = gpu_memory_at(addr);
    REQUIRE(OWNED(o), INVALID_VALUE);
    *base = o->addr, *size = o->size;
    return OK;
}
OTHER_ABI(cuMemGetAddressRange, 2000)
PROVIDE(cuMemGetAddressRange, 3020)

static bool reachable_on(const Context *peer, uintptr_t addr, size_t size) {
    for (uintptr_t at = addr; at < addr + size;) {
        Object *o = gpu_memory_at(at);
        if (!o || o->gpu != peer->gpu || (o->kind == MAPPING && !open_to(o, current()->gpu))) return false;
        at = o->addr + o->size;
    }
    return true;
}

static bool copy_over_link(Op *op) { return link_kind == LOSSY || memcpy((void *)op->dst, (void *)op->src, op->size); }

static int cuMemcpyPeerAsync(uintptr_t dst, Context *to, uintptr_t src, Context *from, size_t size, void *stream) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE(to == current() && from && from->retained && (from == to || enabled[to->gpu][from->gpu]), INVALID_CONTEXT);
    REQUIRE(reachable(dst, size) && reachable_on(from, src, size), INVALID_VALUE);
    enqueue(q, (Op){.run = copy_over_link, .dst = dst, .src = src, .size = size});
    return OK;
}
PROVIDE(cuMemcpyPeerAsync, 4000)
