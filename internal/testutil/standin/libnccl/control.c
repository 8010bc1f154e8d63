// What the Go side of a test calls, and the checks that every function shares.
#include "standin.h"
#include <pthread.h>

struct Cuda cuda;
static int (*get_proc)(const char *, void *, int, uint64_t, int *);
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char violations[512];
static long countdown;

int lock(void) { return pthread_mutex_lock(&mutex); }
void unlock(int *held) { pthread_mutex_unlock(&mutex); }

int violation(const char *function, const char *rule) {
    size_t used = strlen(violations);
    snprintf(violations + used, sizeof violations - used, "%s needs %s\n", function, rule);
    return INVALID_USAGE;
}

bool fails_now(void) { return countdown > 0 && --countdown == 0; }

void *current_context(void) {
    enum { LEGACY_STREAM = 1 };
    if (!cuda.mem_ops) {
        get_proc("cuCtxGetCurrent", &cuda.get_context, 4000, LEGACY_STREAM, NULL);
        get_proc("cuCtxSetCurrent", &cuda.set_context, 4000, LEGACY_STREAM, NULL);
        get_proc("cuMemGetInfo", &cuda.mem_info, 3020, LEGACY_STREAM, NULL);
        get_proc("cuMemAlloc", &cuda.alloc, 3020, LEGACY_STREAM, NULL);
        get_proc("cuMemFree", &cuda.free, 3020, LEGACY_STREAM, NULL);
        get_proc("cuMemHostAlloc", &cuda.host_alloc, 2020, LEGACY_STREAM, NULL);
        get_proc("cuMemFreeHost", &cuda.host_free, 2000, LEGACY_STREAM, NULL);
        get_proc("cuStreamBatchMemOp", &cuda.mem_ops, 11070, LEGACY_STREAM, NULL);
    }
    void *context = NULL;
    cuda.get_context(&context);
    return context;
}

EXPORT void standin_attach(void *lookup) { get_proc = lookup; }
EXPORT void standin_attach_facts(void *function) { cuda.facts = function; }
EXPORT void standin_attach_bus(void *function) { cuda.bus = function; }
EXPORT void standin_attach_capturing(void *function) { cuda.capturing = function; }
EXPORT void standin_attach_capture(void *function) { cuda.capture = function; }

EXPORT void standin_fail(long nth) {
    LOCKED;
    countdown = nth;
}

EXPORT int standin_failure_pending(void) {
    LOCKED;
    return countdown > 0;
}

EXPORT void standin_disconnect(long rank) {
    LOCKED;
    for (Comm *c = comms; c; c = c->next)
        if (c->rank == rank) c->state = REMOTE_ERROR;
}

EXPORT int standin_communicators(void) {
    LOCKED;
    int count = 0;
    for (Comm *c = comms; c; c = c->next) count += !c->freed;
    return count;
}

EXPORT void standin_getenv(const char *name, char *out, size_t size) { snprintf(out, size, "%s", getenv(name) ?: ""); }

EXPORT void standin_problems(const char *unused, char *out, size_t size) {
    LOCKED;
    for (Comm *c = comms; c; c = c->next)
        if (!c->freed) violation("the end of the test", "every communicator destroyed or aborted");
    if (allocations) violation("the end of the test", "all memory freed");
    snprintf(out, size, "%s", violations);
}

EXPORT int ncclGetVersion(int *out) {
    *out = VERSION;
    return OK;
}

EXPORT const char *ncclGetErrorString(int result) { return result == REMOTE_ERROR ? "remote process exited" : "stand-in error"; }
EXPORT const char *ncclGetLastError(Comm *unused) { return HIDDEN_PEERS ? "Cuda failure 101 'invalid device ordinal'" : ""; }
