// Imitations of the library's kernels, and of those that its tests load.
#include "kernels.h"

typedef struct { uintptr_t dst, src; size_t size; } Range;

// The table is read when the launch runs, as on a GPU.
static bool copy_ranges(Op *op) {
    for (Range *r = (Range *)op->src; r < (Range *)(op->src + op->size); r++) memcpy((void *)r->dst, (void *)r->src, r->size);
    return true;
}

static int copy_batch(Queue *q, void **params) {
    Range *table = PARAM(Range *, 0);
    size_t count = PARAM(size_t, 1);
    REQUIRE(reachable((uintptr_t)table, count * sizeof *table), INVALID_VALUE);
    for (Range *r = table; r < table + count; r++)
        REQUIRE(reachable(r->dst, r->size) && reachable(r->src, r->size), INVALID_VALUE);
    enqueue(q, (Op){.run = copy_ranges, .src = (uintptr_t)table, .size = count * sizeof *table});
    return OK;
}
IMITATE(copy_batch)

// The kernel's parameters, in order.
typedef struct { uintptr_t starts, indices; } RowSide;
typedef struct { RowSide dst, src; size_t layers, count, size; } Rows;

static uintptr_t row_at(const Rows *r, RowSide side, size_t n) {
    if (!side.indices) return side.starts + n * r->size;
    return ((uintptr_t *)side.starts)[n / r->count] + ((size_t *)side.indices)[n % r->count] * r->size;
}

static bool move_rows(Op *op) {
    const Rows *r = op->job;
    for (size_t n = 0; n < r->layers * r->count; n++) memcpy((void *)row_at(r, r->dst, n), (void *)row_at(r, r->src, n), r->size);
    return true;
}

static int check_rows(const Rows *r, RowSide side) {
    REQUIRE(!side.indices || (reachable(side.starts, r->layers * 8) && reachable(side.indices, r->count * 8)), INVALID_VALUE);
    for (size_t n = 0; n < r->layers * r->count; n++) REQUIRE(reachable(row_at(r, side, n), r->size), INVALID_VALUE);
    return OK;
}

static int copy_rows(Queue *q, void **params) {
    Rows *r = malloc(sizeof *r); // never freed, since a graph may replay it
    for (size_t i = 0; i < sizeof *r / sizeof(size_t); i++) memcpy((size_t *)r + i, params[i], sizeof(size_t));
    TRY(check_rows(r, r->dst));
    TRY(check_rows(r, r->src));
    enqueue(q, (Op){.run = move_rows, .job = r, .dst = r->dst.starts, .src = r->src.starts, .size = 8});
    return OK;
}
IMITATE(copy_rows)

static bool store_value(Op *op) { return memcpy((void *)op->dst, &op->value, op->size); }

// Writes its other arguments to the first, as drivertest.PTX describes.
static int echo(Queue *q, void **params) {
    static const struct { int param, from, to, size; } parts[] = {
        {1, 0, 0, 1}, {2, 0, 2, 2}, {3, 0, 4, 4}, {4, 0, 8, 4}, {4, 4, 12, 4}, {5, 0, 16, 4}, {5, 4, 20, 4}, {5, 8, 24, 4},
    };
    REQUIRE(reachable(PARAM(uintptr_t, 0), 28), INVALID_VALUE);
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        Op op = {.run = store_value, .dst = PARAM(uintptr_t, 0) + parts[i].to, .size = parts[i].size};
        memcpy(&op.value, (char *)params[parts[i].param] + parts[i].from, op.size);
        enqueue(q, op);
    }
    return OK;
}
IMITATE(echo)

static bool fault_when_set(Op *op) {
    enum { ILLEGAL_ADDRESS = 700 };
    if (__atomic_load_n((uint32_t *)op->src, __ATOMIC_ACQUIRE)) fault = ILLEGAL_ADDRESS;
    return false;
}

// Only the use that tests make of it: a store to an address where nothing is.
static int store_when_set(Queue *q, void **params) {
    REQUIRE(reachable(PARAM(uintptr_t, 0), 4) && !reachable(PARAM(uintptr_t, 1), 4), INVALID_VALUE);
    enqueue(q, (Op){.run = fault_when_set, .src = PARAM(uintptr_t, 0), .size = 4});
    return OK;
}
IMITATE(store_when_set)

enum { FLOAT32, FLOAT16, BFLOAT16, UNCONVERTED, MOST_GAPS = 7 };

// The kernel's parameters, in order.
typedef struct { size_t dst, src, size, first, from, to; struct { size_t every, skip; } gaps[MOST_GAPS]; } Conversion;

static size_t width_of(size_t type) { return type == UNCONVERTED ? 1 : type == FLOAT32 ? 4 : 2; }

static uintptr_t converted_at(const Conversion *c, size_t element) {
    size_t packed = (c->first + element) * width_of(c->to), offset = packed;
    for (int i = 0; i < MOST_GAPS && c->gaps[i].every; i++) offset += packed / c->gaps[i].every * c->gaps[i].skip;
    return c->dst + offset;
}

static bool convert_elements(Op *op) {
    const Conversion *c = op->job;
    for (size_t i = 0, width = width_of(c->from); i < c->size / width; i++) {
        uint32_t bits = 0;
        memcpy(&bits, (char *)c->src + i * width, width);
        if (c->from == BFLOAT16) bits <<= 16;
        if (c->to == BFLOAT16) bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        memcpy((void *)converted_at(c, i), &bits, width_of(c->to));
    }
    free(op->job);
    return true;
}

// Not for float16 or NaNs.
static int convert(Queue *q, void **params) {
    Conversion c;
    for (size_t i = 0; i < sizeof c / sizeof(size_t); i++) memcpy((size_t *)&c + i, params[i], sizeof(size_t));
    REQUIRE(!q->capture && c.from != FLOAT16 && c.to != FLOAT16 && c.size && c.size % width_of(c.from) == 0, INVALID_VALUE);
    uintptr_t start = converted_at(&c, 0), end = converted_at(&c, c.size / width_of(c.from) - 1) + width_of(c.to);
    REQUIRE(reachable(c.src, c.size) && reachable(start, end - start), INVALID_VALUE);
    enqueue(q, (Op){.run = convert_elements, .job = memcpy(malloc(sizeof c), &c, sizeof c), .dst = start, .size = end - start});
    return OK;
}
IMITATE(convert)
