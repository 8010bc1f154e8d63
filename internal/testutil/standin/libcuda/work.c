// Copies, fills and memory operations.
#include "standin.h"

static bool copy(Op *op) { return memcpy((void *)op->dst, (void *)op->src, op->size); }

static int cuMemcpyAsync(uintptr_t dst, uintptr_t src, size_t size, void *stream) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE(reachable(dst, size) && reachable(src, size), INVALID_VALUE);
    enqueue(q, (Op){.run = copy, .dst = dst, .src = src, .size = size});
    return OK;
}
PROVIDE(cuMemcpyAsync, 4000)

typedef struct { int order; Location src_hint, dst_hint; unsigned flags; } CopyAttributes;

static int cuMemcpyBatchAsync(const uintptr_t *dsts, const uintptr_t *srcs, const size_t *sizes, size_t count,
                              const CopyAttributes *attributes, const size_t *firsts, size_t attribute_count,
                              size_t *failed, void *stream) {
    enum { STREAM_ORDER = 1, PREFER_OVERLAP = 1, LEGACY_STREAM = 1 };
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE((uintptr_t)stream > LEGACY_STREAM && count > 0 && failed, INVALID_VALUE);
    REQUIRE(!q->capture, CAPTURE_UNSUPPORTED);
    REQUIRE(attribute_count == 1 && firsts[0] == 0, INVALID_VALUE);
    REQUIRE(attributes->order == STREAM_ORDER && attributes->flags == PREFER_OVERLAP, INVALID_VALUE);
    for (size_t i = 0; i < count; i++)
        REQUIRE(sizes[i] > 0 && reachable(dsts[i], sizes[i]) && reachable(srcs[i], sizes[i]), INVALID_VALUE);
    while (count--) // backwards, since a batch has no order
        enqueue(q, (Op){.run = copy, .dst = dsts[count], .src = srcs[count], .size = sizes[count]});
    return OK;
}
PROVIDE(cuMemcpyBatchAsync, 12080)
OTHER_ABI(cuMemcpyBatchAsync, 13000)

typedef struct { size_t x, y; int type; void *host; uintptr_t addr; void *array; size_t pitch; } Side;
typedef struct { Side src, dst; size_t width, height; } Copy2D;

static int check_side(const Side *side, const Copy2D *c) {
    enum { UNIFIED = 4 };
    REQUIRE(side->type == UNIFIED && !side->x && !side->y, INVALID_VALUE);
    REQUIRE(side->pitch >= c->width && side->pitch <= MAX_PITCH, INVALID_VALUE);
    REQUIRE(reachable(side->addr, (c->height - 1) * side->pitch + c->width), INVALID_VALUE);
    return OK;
}

static int cuMemcpy2DAsync(const Copy2D *c, void *stream) {
    ENTER_STREAM(q, stream, ANYWHERE);
    TRY(check_side(&c->src, c));
    TRY(check_side(&c->dst, c));
    for (size_t y = 0; y < c->height; y++)
        enqueue(q, (Op){.run = copy, .dst = c->dst.addr + y * c->dst.pitch, .src = c->src.addr + y * c->src.pitch, .size = c->width});
    return OK;
}
OTHER_ABI(cuMemcpy2DAsync, 2000)
PROVIDE(cuMemcpy2DAsync, 3020)

static bool fill(Op *op) {
    if (op->width == 1) return memset((void *)op->dst, op->value, op->size);
    for (size_t at = 0; at < op->size; at += op->width) memcpy((char *)op->dst + at, &op->value, op->width);
    return true;
}

#define MEMSET(name, Element) \
    static int name(uintptr_t dst, Element value, size_t count, void *stream) { \
        ENTER_STREAM(q, stream, ANYWHERE); \
        REQUIRE(dst % sizeof value == 0 && reachable(dst, count * sizeof value), INVALID_VALUE); \
        enqueue(q, (Op){.run = fill, .dst = dst, .size = count * sizeof value, .value = value, .width = sizeof value}); \
        return OK; \
    } \
    PROVIDE(name, 3020)
MEMSET(cuMemsetD8Async, uint8_t)
MEMSET(cuMemsetD16Async, uint16_t)
MEMSET(cuMemsetD32Async, uint32_t)

static bool wait_value(Op *op) { return (int32_t)(__atomic_load_n((uint32_t *)op->dst, __ATOMIC_SEQ_CST) - op->value) >= 0; }

static bool write_value(Op *op) {
    __atomic_store_n((uint32_t *)op->dst, op->value, __ATOMIC_SEQ_CST);
    return true;
}

typedef struct { int operation; uintptr_t addr; uint32_t value, upper; unsigned flags; uint64_t rest[2]; } MemOp;

uintptr_t host_word(uintptr_t addr) {
    bool aliased = alias_registered && (by_address(REGISTRATION, addr ^ ALIAS) || by_address(REGISTRATION, addr));
    return aliased ? addr ^ ALIAS : addr;
}

static int cuStreamBatchMemOp(void *stream, unsigned count, const MemOp *ops, unsigned flags) {
    enum { WAIT_32 = 1, WRITE_32 = 2 };
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE(count < 256 && !flags, INVALID_VALUE);
    for (const MemOp *op = ops; op < ops + count; op++) {
        REQUIRE((op->operation == WAIT_32 || op->operation == WRITE_32) && !op->flags, INVALID_VALUE);
        REQUIRE(op->addr % 4 == 0 && reachable(host_word(op->addr), 4) && !by_address(MANAGED_BLOCK, op->addr), INVALID_VALUE);
    }
    for (const MemOp *op = ops; op < ops + count; op++)
        enqueue(q, (Op){.run = op->operation == WAIT_32 ? wait_value : write_value, .dst = host_word(op->addr), .size = 4, .value = op->value});
    return OK;
}
OTHER_ABI(cuStreamBatchMemOp, 8000)
PROVIDE(cuStreamBatchMemOp, 11070)
