// Imitations of the collectives' kernels, for float32 and bytes. Those of the switch reach only bound memory.
#include "kernels.h"
#include "multicast.h"

typedef struct {
    char *blocks[MAX_GPUS]; // the range in each
    const char *source;     // null for a sum
    size_t ranks, size;
    const Team *team; // for the switch, with the range's offset in its object
    size_t offset;
} Job;

// Once a rank has unbound, as after a failure, the switch has no result to give.
static void route(Job *j) {
    size_t members = 0;
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (j->team->bound[gpu]) j->blocks[members++] = (char *)j->team->bound[gpu]->addr + j->offset;
    if (members != j->ranks || switch_loses_data()) j->size = 0;
}

static bool perform(Op *op) {
    Job *j = (Job *)op->src;
    if (j->team) route(j);
    for (size_t at = 0; !j->source && at < j->size; at += sizeof(float)) {
        float sum = 0;
        for (size_t rank = 0; rank < j->ranks; rank++) sum += *(float *)(j->blocks[rank] + at);
        for (size_t rank = 0; rank < j->ranks; rank++) *(float *)(j->blocks[rank] + at) = sum;
    }
    for (size_t rank = 0; j->source && rank < j->ranks; rank++) memmove(j->blocks[rank], j->source, j->size);
    free(j);
    return true;
}

static bool pass(Op *op) { return op; }

// A negative root sums.
static int queue_job(Queue *q, void **params, bool by_switch, size_t part, long root) {
    size_t size = PARAM(size_t, 1), stride = PARAM(size_t, 2), ranks = PARAM(size_t, 3);
    uintptr_t start = PARAM(uintptr_t, 0) + part * size, multicast = start + ranks * stride;
    REQUIRE(ranks <= MAX_GPUS && root < (long)ranks && stride % 16 == 0, INVALID_VALUE);
    Job job = {.source = root < 0 ? NULL : (char *)start + root * stride, .ranks = ranks, .size = size};
    for (size_t rank = 0; rank < ranks; rank++) {
        job.blocks[rank] = (char *)start + rank * stride;
        REQUIRE(reachable(start + rank * stride, size), INVALID_VALUE);
    }
    if (by_switch) {
        Object *mapping = by_address(MAPPING, multicast);
        REQUIRE(reachable(multicast, size) && mapping->mapping.team, INVALID_VALUE);
        job.team = mapping->mapping.team, job.offset = multicast - mapping->addr;
    }
    enqueue(q, (Op){.run = perform, .src = (uintptr_t)memcpy(malloc(sizeof job), &job, sizeof job)});
    // These keep every mapping in use until the job has run.
    for (size_t slot = 0; slot < ranks + by_switch; slot++) enqueue(q, (Op){.run = pass, .dst = start + slot * stride, .size = size});
    return OK;
}

static int spread(Queue *q, void **params, bool by_switch) {
    for (size_t part = 0; part < PARAM(size_t, 5); part++) TRY(queue_job(q, params, by_switch, part, PARAM(long, 4) + part));
    return OK;
}

static int peer_sum_f32(Queue *q, void **params) { return queue_job(q, params, false, 0, -1); }
static int switch_sum_f32(Queue *q, void **params) { return queue_job(q, params, true, 0, -1); }
static int peer_spread(Queue *q, void **params) { return spread(q, params, false); }
static int switch_spread(Queue *q, void **params) { return spread(q, params, true); }
IMITATE(peer_sum_f32)
IMITATE(switch_sum_f32)
IMITATE(peer_spread)
IMITATE(switch_spread)
