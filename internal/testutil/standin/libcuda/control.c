// What tests set and ask, and the checks that every call passes through.
#include "standin.h"
#include <pthread.h>
#include <stdio.h>

#define DEFINE(name) long name;
SETTINGS(DEFINE)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char violations[512];
static struct { char function[64]; long countdown; int result; } failure;
static struct { const char *function; long count; } calls[256];

int lock(void) { return pthread_mutex_lock(&mutex); }

void unlock(int *held) {
    (void)held;
    pthread_mutex_unlock(&mutex);
}

int violation(const char *function, const char *rule, int result) {
    size_t used = strlen(violations);
    snprintf(violations + used, sizeof violations - used, "%s requires %s\n", function, rule);
    return result;
}

static void count(const char *function) {
    int i = 0;
    while (calls[i].function && calls[i].function != function) i++;
    calls[i].function = function;
    calls[i].count++;
}

static bool matches(const char *wanted, const char *function) { return !*wanted || !strcmp(wanted, function); }

int enter(const char *function, int flags) {
    count(function);
    if (!(flags & RESTORES) && matches(failure.function, function) && failure.countdown > 0 && !--failure.countdown)
        return failure.result;
    if (flags & IN_CONTEXT) {
        if (!current() || !current()->retained) return violation(function, "a live current context", INVALID_CONTEXT);
        TRY(fault ?: current()->fault);
    }
    return flags & UNSAFE ? check_captures() : OK;
}

EXPORT long standin_set(const char *name, long value) {
    LOCKED;
#define SET(setting) if (!strcmp(name, #setting)) return setting = value, true;
    SETTINGS(SET)
    return false;
}

EXPORT void standin_fault_context(const char *unused, long gpu, long result) {
    LOCKED;
    (void)unused;
    contexts[gpu].fault = result;
}

EXPORT void standin_fail(const char *function, long nth, long result) {
    LOCKED;
    snprintf(failure.function, sizeof failure.function, "%s", function);
    failure.countdown = nth;
    failure.result = result;
}

EXPORT long standin_failure_pending(void) {
    LOCKED;
    return failure.countdown > 0;
}

EXPORT long standin_calls(const char *function) {
    LOCKED;
    long total = 0;
    for (int i = 0; calls[i].function; i++)
        if (matches(function, calls[i].function)) total += calls[i].count;
    return total;
}

EXPORT void standin_take_violations(char *out, long size) {
    LOCKED;
    snprintf(out, size, "%s", violations);
    violations[0] = 0;
}

EXPORT void standin_live(char *out, long size) {
    static const char *names[KIND_COUNT] = {
        [GPU_BLOCK] = "gpu", [MANAGED_BLOCK] = "managed", [HOST_BLOCK] = "host", [REGISTRATION] = "registration",
        [POOL_BLOCK] = "pool-block", [MAPPING] = "mapping", [RESERVATION] = "reservation", [PAGE] = "page",
        [POOL] = "pool", [STREAM] = "stream", [EVENT] = "event", [GRAPH] = "graph", [MODULE] = "module",
        [OPENED] = "opened-ipc", [BINDING] = "multicast-binding",
    };
    LOCKED;
    FILE *text = fmemopen(out, size, "w");
    for (Kind kind = DEAD + 1; kind < KIND_COUNT; kind++) {
        int live = 0;
        EACH(o, kind) live++;
        if (live) fprintf(text, "%s:%d ", names[kind], live);
    }
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (contexts[gpu].retained) fprintf(text, "context%d:%d ", gpu, contexts[gpu].retained);
    fclose(text);
}
