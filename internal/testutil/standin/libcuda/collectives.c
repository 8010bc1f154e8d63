// Imitations of the collectives' kernels, for float32 and bytes. Those of the switch reach only bound memory. Each is a few
// operations that keep their state in the barrier's area, so a graph can replay them.
#include "kernels.h"
#include "multicast.h"

enum { MOST_BLOCKS = 32, ENTRIES = 128, DIGEST_BITS = 16 };
typedef enum { NOTHING, TWO_SHOT, ONE_SHOT, SPREAD } Work;
typedef struct { uint64_t area, stride, rank, alarm, report, digest, fatal; } Barrier;

// It is never freed, since a graph may hold it.
typedef struct {
    Work work;
    uint64_t start, size, stride, ranks, first, parts;
    Barrier barrier;
    const Team *team; // for the switch, with the range's offset in its object
    size_t offset;
    bool passed;
    float *sums; // of a one-shot
} Job;

#define JOB Job *j = op->job
#define LOAD(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)
#define STORE(word, value) __atomic_store_n(word, value, __ATOMIC_SEQ_CST)

static uint64_t *tickets(const Job *j) { return (uint64_t *)(j->barrier.area + j->barrier.rank * j->barrier.stride); }

static uint64_t *cell(const Job *j, uint64_t owner, uint64_t row, uint64_t writer) {
    return (uint64_t *)(j->barrier.area + owner * j->barrier.stride + ENTRIES) + row * j->ranks + writer;
}

static uint64_t epoch(const Job *j) { return *tickets(j) / MOST_BLOCKS; }

static uint64_t entry_flag(const Job *j) { return epoch(j) << DIGEST_BITS | j->barrier.digest; }

static bool alarmed(uint64_t alarm) { return LOAD((uint32_t *)host_word(alarm)); }

static bool post_entry(Op *op) {
    JOB;
    *tickets(j) += MOST_BLOCKS;
    for (uint64_t peer = 0; peer < j->ranks; peer++) STORE(cell(j, peer, epoch(j) % 2, j->barrier.rank), entry_flag(j));
    return true;
}

static bool await_entries(Op *op) {
    JOB;
    j->passed = false;
    for (uint64_t peer = 0; peer < j->ranks; peer++) {
        uint64_t flag = LOAD(cell(j, j->barrier.rank, epoch(j) % 2, peer));
        if (flag == entry_flag(j)) continue;
        if (flag >> DIGEST_BITS != epoch(j) || !j->barrier.report) return alarmed(j->barrier.alarm);
        STORE((uint32_t *)host_word(j->barrier.report), 1);
        return true;
    }
    return j->passed = true;
}

static bool post_exit(Op *op) {
    JOB;
    for (uint64_t peer = 0; j->passed && peer < j->ranks; peer++) STORE(cell(j, peer, 2, j->barrier.rank), epoch(j));
    return true;
}

static bool await_exits(Op *op) {
    JOB;
    for (uint64_t peer = 0; j->passed && peer < j->ranks; peer++)
        if (LOAD(cell(j, j->barrier.rank, 2, peer)) != epoch(j)) return alarmed(j->barrier.alarm);
    if (j->passed && j->work == ONE_SHOT) memcpy((char *)j->start + j->barrier.rank * j->stride, j->sums, j->size);
    return true;
}

// Once a rank has unbound, as after a failure, the switch has no result to give.
static bool find_blocks(const Job *j, char **blocks) {
    size_t members = 0;
    for (; !j->team && members < j->ranks; members++) blocks[members] = (char *)j->start + members * j->stride;
    for (int gpu = 0; j->team && gpu < MAX_GPUS; gpu++)
        if (j->team->bound[gpu]) blocks[members++] = (char *)j->team->bound[gpu]->addr + j->offset;
    return members == j->ranks && !(j->team && switch_loses_data());
}

static bool perform(Op *op) {
    JOB;
    char *blocks[MAX_GPUS];
    if (!j->passed || !find_blocks(j, blocks)) return true;
    for (size_t at = 0; j->work != SPREAD && at < j->size; at += sizeof(float)) {
        float sum = 0;
        for (size_t rank = 0; rank < j->ranks; rank++) sum += *(float *)(blocks[rank] + at);
        if (j->work == ONE_SHOT) j->sums[at / sizeof sum] = sum;
        for (size_t rank = 0; j->work == TWO_SHOT && rank < j->ranks; rank++) *(float *)(blocks[rank] + at) = sum;
    }
    for (size_t part = 0; j->work == SPREAD && part < j->parts; part++)
        for (size_t rank = 0; rank < j->ranks; rank++)
            memmove(blocks[rank] + part * j->size, (char *)j->start + (j->first + part) * j->stride + part * j->size, j->size);
    return true;
}

static bool pass(Op *op) { return op; }

static Job *new_job(Work work, uint64_t ranks, void **barrier) {
    Job *j = calloc(1, sizeof *j);
    *j = (Job){.work = work, .ranks = ranks, .parts = 1, .passed = true};
    for (size_t i = 0; i < sizeof j->barrier / sizeof(uint64_t); i++) ((uint64_t *)&j->barrier)[i] = *(uint64_t *)barrier[i];
    return j;
}

static void queue_steps(Queue *q, Job *j) {
    bool (*steps[])(Op *) = {post_entry, await_entries, perform, post_exit, await_exits};
    for (size_t i = 0; i < (j->work == NOTHING ? 2 : 5); i++)
        if (j->barrier.area || steps[i] == perform) enqueue(q, (Op){.run = steps[i], .job = j});
}

static int queue_range(Queue *q, void **params, Work work) {
    Job *j = new_job(work, PARAM(uint64_t, 3), params + 5);
    j->start = PARAM(uint64_t, 0), j->size = PARAM(uint64_t, 1), j->stride = PARAM(uint64_t, 2);
    if (work == SPREAD) j->first = PARAM(uint64_t, 12), j->parts = PARAM(uint64_t, 13);
    if (work == ONE_SHOT) j->sums = malloc(j->size);
    size_t slots = j->ranks + (PARAM(uint64_t, 4) != 0), span = j->size * j->parts;
    REQUIRE(j->ranks <= MAX_GPUS && j->first + j->parts <= j->ranks && j->stride % 16 == 0, INVALID_VALUE);
    for (size_t slot = 0; slot < slots; slot++) REQUIRE(reachable(j->start + slot * j->stride, span ?: 1), INVALID_VALUE);
    if (slots > j->ranks) {
        uintptr_t multicast = j->start + j->ranks * j->stride;
        Object *mapping = by_address(MAPPING, multicast);
        REQUIRE(mapping->mapping.team, INVALID_VALUE);
        j->team = mapping->mapping.team, j->offset = multicast - mapping->addr;
    }
    queue_steps(q, j);
    // These keep every mapping in use until the job has run.
    for (size_t slot = 0; slot < slots; slot++) enqueue(q, (Op){.run = pass, .dst = j->start + slot * j->stride, .size = span ?: 1});
    return OK;
}

static int sum_two_shot_f32(Queue *q, void **params) { return queue_range(q, params, TWO_SHOT); }
static int sum_one_shot_f32(Queue *q, void **params) { return queue_range(q, params, ONE_SHOT); }
static int spread(Queue *q, void **params) { return queue_range(q, params, SPREAD); }
IMITATE(sum_two_shot_f32)
IMITATE(sum_one_shot_f32)
IMITATE(spread)

static int barrier(Queue *q, void **params) {
    queue_steps(q, new_job(NOTHING, PARAM(uint64_t, 0), params + 1));
    return OK;
}
IMITATE(barrier)

typedef struct { uint64_t tally, base, first, pitch, words, skipped, alarm; } Counters;

static bool raise_tally(Op *op) { return ++*(uint32_t *)((Counters *)op->job)->tally, true; }

static bool visit_counters(Op *op) {
    Counters *c = op->job;
    uint32_t count = c->base + *(uint32_t *)c->tally;
    for (uint64_t i = 0; i < c->words; i++) {
        uint32_t *word = (uint32_t *)host_word(c->first + i * c->pitch);
        if (i == c->skipped) continue;
        if (!c->alarm) STORE(word, count);
        else if ((int32_t)(LOAD(word) - count) < 0) return alarmed(c->alarm);
    }
    return true;
}

static int queue_counters(Queue *q, void **params, size_t count) {
    uint64_t *words = calloc(1, sizeof(Counters)); // never freed, like a Job
    for (size_t i = 0; i < count; i++) words[i] = PARAM(uint64_t, i);
    REQUIRE(reachable(words[0], 4) && reachable(host_word(words[2]), 4), INVALID_VALUE);
    enqueue(q, (Op){.run = raise_tally, .job = words});
    enqueue(q, (Op){.run = visit_counters, .job = words});
    return OK;
}

static int post_count(Queue *q, void **params) { return queue_counters(q, params, 6); }
static int await_count(Queue *q, void **params) { return queue_counters(q, params, 7); }
IMITATE(post_count)
IMITATE(await_count)
