// Stream-ordered pools. A freed block serves only a request of its own size.
#include "standin.h"

typedef struct { int type, handle_types; Location location; unsigned char rest[72]; } PoolProps;
enum { RELEASE_THRESHOLD = 4, RESERVED = 5, RESERVED_PEAK = 6, USED = 7 };

#define ENTER_POOL(pool) ENTER(IN_CONTEXT | UNSAFE); REQUIRE(by_handle(POOL, pool) && OWNED(pool), INVALID_VALUE)

static size_t bytes(Object *pool, bool with_freed) {
    size_t total = 0;
    EACH(o, POOL_BLOCK) if (o->block.pool == pool && (with_freed || !o->block.freed)) total += o->size;
    return total;
}

static void trim(Object *pool, size_t keep, bool unfinished_too) {
    for (Object *o = objects, *next; o && bytes(pool, true) > keep; o = next) {
        next = o->next;
        if (o->kind != POOL_BLOCK || o->block.pool != pool || !o->block.freed) continue;
        bool finished = passed(o->block.freed_at);
        if (finished) munmap((void *)o->addr, o->size);
        if (finished || unfinished_too) destroy(o);
    }
}

static int cuMemPoolCreate(Object **pool, const PoolProps *props) {
    static const unsigned char zeros[sizeof props->rest];
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(!no_pools, NOT_SUPPORTED);
    REQUIRE(props->type == 1 && props->location.type == 1 && props->location.id == current()->gpu, INVALID_VALUE);
    REQUIRE(!props->handle_types && !memcmp(props->rest, zeros, sizeof zeros), INVALID_VALUE);
    *pool = create(POOL, current()->gpu, 0, 0);
    return OK;
}
PROVIDE(cuMemPoolCreate, 11020)

static int cuMemPoolDestroy(Object *pool) {
    ENTER_POOL(pool);
    REQUIRE(bytes(pool, false) == 0, INVALID_VALUE);
    trim(pool, 0, true);
    destroy(pool);
    return OK;
}
PROVIDE(cuMemPoolDestroy, 11020)

static int cuMemPoolSetAttribute(Object *pool, int attribute, const uint64_t *value) {
    ENTER_POOL(pool);
    REQUIRE(attribute == RELEASE_THRESHOLD && *value == UINT64_MAX, INVALID_VALUE);
    return OK;
}
PROVIDE(cuMemPoolSetAttribute, 11020)

static int cuMemPoolGetAttribute(Object *pool, int attribute, uint64_t *value) {
    ENTER_POOL(pool);
    REQUIRE(attribute >= RESERVED && attribute <= USED, INVALID_VALUE);
    *value = attribute == RESERVED_PEAK ? pool->size : bytes(pool, attribute == RESERVED);
    return OK;
}
PROVIDE(cuMemPoolGetAttribute, 11020)

static int cuMemPoolTrimTo(Object *pool, size_t keep) {
    ENTER_POOL(pool);
    trim(pool, keep, false);
    return OK;
}
PROVIDE(cuMemPoolTrimTo, 11020)

static int cuMemAllocFromPoolAsync(uintptr_t *addr, size_t size, Object *pool, void *stream) {
    ENTER_POOL(pool);
    Queue *q = queue_of(stream);
    REQUIRE(q && size > 0, INVALID_VALUE);
    REQUIRE(!q->capture, CAPTURE_UNSUPPORTED); // The memory would be the graph's, and exist only after a launch.
    EACH(o, POOL_BLOCK) {
        if (o->block.pool != pool || !o->block.freed || o->size != size) continue;
        if (o->block.freed_at.queue != q && !passed(o->block.freed_at)) continue;
        o->block.freed = false;
        *addr = o->addr;
        return OK;
    }
    if (size > gpu_bytes_free(pool->gpu)) return OUT_OF_MEMORY;
    TRY(map_anonymous(addr, size, 0, PROT_READ | PROT_WRITE));
    create(POOL_BLOCK, pool->gpu, *addr, size)->block.pool = pool;
    if (bytes(pool, true) > pool->size) pool->size = bytes(pool, true);
    return OK;
}
PROVIDE(cuMemAllocFromPoolAsync, 11020)

static int cuMemFreeAsync(uintptr_t addr, void *stream) {
    ENTER(IN_CONTEXT | UNSAFE);
    Object *o = by_address(POOL_BLOCK, addr);
    REQUIRE(o && o->addr == addr && !o->block.freed && queue_of(stream), INVALID_VALUE);
    o->block.freed = true;
    o->block.freed_at = end_of(queue_of(stream));
    return OK;
}
PROVIDE(cuMemFreeAsync, 11020)
