// The life of a communicator.
#include "standin.h"
#include <limits.h>

Comm *comms;

typedef struct { World *world; unsigned char pattern[120]; } UniqueId;
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_ctas, max_ctas;
    const char *net_name;
    int split_share;
} Config;

EXPORT int ncclGetUniqueId(UniqueId *id) {
    LOCKED;
    MAY_FAIL;
    id->world = calloc(1, sizeof(World));
    for (size_t i = 0; i < sizeof id->pattern; i++) id->pattern[i] = 255 - i;
    return OK;
}

// Older releases keep a job in the variables of the thread that started it. Polling does not join it: the
// communicator's next other call does, and resets those variables, whatever that thread is then using them for.
static __thread Comm *thread_job;

bool joins_on_its_thread(Comm *c) {
    Comm **holder = c->unjoined;
    c->unjoined = NULL;
    if (holder == &thread_job) thread_job = NULL;
    return !holder || holder == &thread_job;
}

static int finish_job(Comm *c, bool (*job)(Comm *)) {
    while (!job(c)) {
        unlock(NULL);
        usleep(100);
        lock();
    }
    return c->state;
}

int start_job(Comm *c, bool (*job)(Comm *)) {
    if (c->blocking) return finish_job(c, job);
    if (VERSION < 22700) {
        if (thread_job) violation(__func__, "the thread's last job joined");
        *(c->unjoined = &thread_job) = c;
    }
    c->job = job;
    c->polls = 2;
    return IN_PROGRESS;
}

static bool all_joined(Comm *c) {
    for (int rank = 0; rank < c->world->size; rank++)
        if (!c->world->ranks[rank]) return false;
    if (HIDDEN_PEERS) c->state = CUDA_ERROR;
    return true;
}

static int init(Comm **out, int size, const UniqueId *id, int rank, const Config *config) {
    enum { PORTABLE_AND_MAPPED = 3 };
    LOCKED;
    REQUIRE(current_context() && !group_depth && size <= MAX_RANKS && rank >= 0 && rank < size);
    for (size_t i = 0; i < sizeof id->pattern; i++) REQUIRE(id->pattern[i] == 255 - i);
    REQUIRE(config->size == sizeof *config && config->magic == 0xcafebeef && config->version >= 21700 && config->version <= VERSION);
    REQUIRE((config->blocking == 0 || (ALLOW_BLOCKING && config->blocking == 1)) && !config->net_name && config->split_share == INT_MIN);
    REQUIRE(config->cluster_size == INT_MIN && config->min_ctas == INT_MIN && config->max_ctas == INT_MIN);
    World *w = id->world;
    REQUIRE((!w->size || w->size == size) && !w->ranks[rank]);
    for (int other = 0; other < size; other++) REQUIRE(!w->ranks[other] || cuda.bus(w->ranks[other]->context) != cuda.bus(current_context()));
    MAY_FAIL;
    Comm *c = calloc(1, sizeof *c);
    *c = (Comm){.next = comms, .world = w, .rank = rank, .context = current_context(), .blocking = config->blocking};
    if (cuda.host_alloc(&c->flags, 4096, PORTABLE_AND_MAPPED)) return CUDA_ERROR;
    *c->flags = (Flags){0};
    w->size = size;
    *out = comms = w->ranks[rank] = c;
    start_engine();
    return start_job(c, all_joined);
}

EXPORT int ncclCommInitRankConfig(Comm **out, int size, UniqueId id, int rank, const Config *config) {
    return init(out, size, &id, rank, config);
}

#if VERSION >= 22300
EXPORT int ncclCommInitRankScalable(Comm **out, int size, int rank, int id_count, const UniqueId *ids, const Config *config) {
    REQUIRE(id_count == 1);
    return init(out, size, ids, rank, config);
}
#endif

EXPORT int ncclCommGetAsyncError(Comm *c, int *out) {
    ENTER_COMM(c);
    if (c->job && !c->state && c->polls-- <= 0 && c->job(c)) {
        c->job = NULL;
        if (fails_now()) c->state = SYSTEM_ERROR;
    }
    *out = c->state ?: c->job ? IN_PROGRESS : OK;
    return OK;
}

EXPORT int ncclCommCount(Comm *c, int *out) {
    ENTER_COMM(c);
    REQUIRE(!c->job && joins_on_its_thread(c));
    *out = c->world->size;
    return c->state;
}

static bool flush(Comm *c) { return c->finalized = !HAS_GRAPHS(c); }

EXPORT int ncclCommFinalize(Comm *c) {
    ENTER_IDLE(c);
    REQUIRE(!c->ops && !c->registered);
    MAY_FAIL;
    return start_job(c, flush);
}

// Like NCCL's, this waits for the streams, and for every graph that holds its work to be destroyed.
static int release(Comm *c) {
    if (!joins_on_its_thread(c)) violation(__func__, "the last job joined on its own thread");
    c->dead = true;
    c->ops = NULL;
    __atomic_store_n(&c->flags->done, c->launches, __ATOMIC_SEQ_CST);
    size_t unused; // A lost device retires nothing.
    while ((HAS_GRAPHS(c) || __atomic_load_n(&c->flags->retired, __ATOMIC_SEQ_CST) != c->launches) && !cuda.mem_info(&unused, &unused)) {
        unlock(NULL);
        usleep(100);
        lock();
    }
    c->freed = true;
    return cuda.host_free(c->flags) ? CUDA_ERROR : OK;
}

EXPORT int ncclCommDestroy(Comm *c) {
    ENTER_COMM(c);
    REQUIRE(c->finalized && !group_depth);
    return release(c);
}

// A thread has no context once the device is lost. NCCL then chooses the communicator's device itself.
EXPORT int ncclCommAbort(Comm *c) {
    LOCKED;
    void *found = current_context();
    REQUIRE(c && !c->dead && (!found || found == c->context) && !group_depth);
    cuda.set_context(c->context);
    int result = release(c);
    cuda.set_context(found);
    return result;
}
