// Start-up, and looking functions up by version.
#include "standin.h"
#include <stdio.h>

typedef struct { const char *name; int since; void *function; } Symbol;
static Symbol symbols[256];
static int symbol_count;
static char hidden[64];
static bool initialized;

void provide(const char *name, int since, void *function) { symbols[symbol_count++] = (Symbol){name, since, function}; }

EXPORT void standin_hide(const char *name) {
    LOCKED;
    snprintf(hidden, sizeof hidden, "%s", name);
}

EXPORT int cuDriverGetVersion(int *out) {
    ENTER(ANYWHERE);
    if (init_result == STUB_LIBRARY) return STUB_LIBRARY;
    *out = version;
    return OK;
}

EXPORT int cuInit(unsigned flags) {
    ENTER(ANYWHERE);
    REQUIRE(flags == 0, INVALID_VALUE);
    TRY(init_result);
    initialized = gpus > 0;
    return initialized ? OK : NO_DEVICE;
}

EXPORT int cuGetProcAddress_v2(const char *name, void **out, int wanted, uint64_t flags, int *status) {
    enum { LEGACY_STREAM = 1 };
    ENTER(ANYWHERE);
    REQUIRE(initialized, NOT_INITIALIZED);
    REQUIRE(version >= 12000 && wanted <= version, INVALID_VALUE);
    REQUIRE(flags == LEGACY_STREAM, INVALID_VALUE);
    Symbol *best = NULL;
    for (Symbol *s = symbols; s < symbols + symbol_count; s++)
        if (!strcmp(s->name, name) && s->since <= wanted && (!best || s->since > best->since)) best = s;
    *out = NULL;
    if (status) *status = 1;
    if (!best || !strcmp(name, hidden)) return OK;
    if (!best->function || best->since != wanted) return violation(name, "the version of its typedef", INVALID_VALUE);
    *out = best->function;
    if (status) *status = 0;
    return OK;
}
