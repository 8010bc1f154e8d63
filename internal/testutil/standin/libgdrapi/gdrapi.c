// A stand-in for libgdrapi that checks how it is called. It maps the stand-in driver's memory at a second address.
#define _GNU_SOURCE
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define GPU_PAGE 65536
enum { UNMAPPED, WRITE_COMBINED, CACHING, DEVICE };

typedef struct { int pins; } Session;
typedef struct { Session *session; uintptr_t addr; size_t size; char *map; } Pin;
typedef struct { unsigned long h; } Handle;
typedef struct { uint64_t va, size; uint32_t page; uint64_t cycles; uint32_t rate; unsigned mapped : 1, wc : 1; } Info;
typedef struct { uint64_t va, size; uint32_t page; uint64_t cycles; uint32_t rate; unsigned mapped : 1, wc : 1; int type; } Info2;

#define SETTINGS(X) X(library_version) X(module_version) X(mapping_type) X(no_module) X(dma_buf) X(disconnected) X(pinnable) X(countdown)
#define DEFINE(name) static long name;
SETTINGS(DEFINE)
static long sessions, pins, copies, inside;
static char violations[512];

static int violation(const char *function, const char *rule) {
    size_t used = strlen(violations);
    snprintf(violations + used, sizeof violations - used, "%s requires %s\n", function, rule);
    return EINVAL;
}
#define REQUIRE(condition) do { if (!(condition)) return violation(__func__, #condition); } while (0)

// The real library has no locks, so only copies may overlap another call. The pause widens the window.
static int enter(const char *function) {
    if (__atomic_fetch_add(&inside, 1, __ATOMIC_SEQ_CST)) violation(function, "one call at a time");
    return usleep(50);
}

static void leave(int *unused) {
    (void)unused;
    __atomic_fetch_sub(&inside, 1, __ATOMIC_SEQ_CST);
}
#define ALONE __attribute__((cleanup(leave))) int entered = enter(__func__)

static bool fails(void) {
    return __atomic_load_n(&countdown, __ATOMIC_SEQ_CST) > 0 && !__atomic_sub_fetch(&countdown, 1, __ATOMIC_SEQ_CST);
}

static bool allocated(const Pin *p) { return ((bool (*)(uintptr_t, size_t))pinnable)(p->addr, p->size); }

EXPORT Session *gdr_open(void) {
    ALONE;
    if (no_module || fails()) return NULL;
    sessions++;
    return calloc(1, sizeof(Session));
}

EXPORT int gdr_close(Session *g) {
    ALONE;
    REQUIRE(g->pins == 0);
    free(g);
    sessions--;
    return fails() ? EIO : 0;
}

EXPORT void gdr_runtime_get_version(int *major, int *minor) { *major = library_version / 100, *minor = library_version % 100; }

EXPORT int gdr_driver_get_version(Session *g, int *major, int *minor) {
    ALONE;
    REQUIRE(g && !dma_buf); // The real library aborts, having no module to ask.
    *major = module_version / 100, *minor = module_version % 100;
    return fails() ? EIO : 0;
}

#ifndef NO_INFO_V2
EXPORT int gdr_get_attribute(Session *g, int attribute, int *value) {
    enum { USING_DMA_BUF = 3 };
    ALONE;
    REQUIRE(g && attribute == USING_DMA_BUF && library_version >= 206);
    *value = dma_buf;
    return fails() ? EIO : 0;
}
#endif

EXPORT int gdr_pin_buffer(Session *g, unsigned long addr, size_t size, uint64_t token, uint32_t space, Handle *out) {
    ALONE;
    Pin pin = {g, addr, size, NULL};
    REQUIRE(!token && !space && size && addr % GPU_PAGE == 0 && size % GPU_PAGE == 0 && allocated(&pin));
    if (fails()) return ENOMEM;
    out->h = (unsigned long)memcpy(malloc(sizeof pin), &pin, sizeof pin);
    g->pins++, pins++;
    return 0;
}

// As in the real library, the handle is gone even if the call fails.
EXPORT int gdr_unpin_buffer(Session *g, Handle h) {
    ALONE;
    Pin *p = (Pin *)h.h;
    REQUIRE(p->session == g && !p->map && allocated(p));
    p->session = NULL;
    g->pins--, pins--;
    return fails() ? EIO : 0;
}

EXPORT int gdr_map(Session *g, Handle h, void **out, size_t size) {
    ALONE;
    Pin *p = (Pin *)h.h;
    REQUIRE(p->session == g && !p->map && size == p->size);
    if (fails()) return ENOMEM;
    int fd = memfd_create("gdr", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, size)) abort();
    if (!disconnected) mmap((void *)p->addr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    *out = p->map = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return close(fd);
}

EXPORT int gdr_unmap(Session *g, Handle h, void *map, size_t size) {
    ALONE;
    Pin *p = (Pin *)h.h;
    REQUIRE(p->session == g && map && map == p->map && size == p->size);
    if (fails()) return EIO;
    p->map = NULL;
    return munmap(map, size);
}

EXPORT int gdr_get_info(Session *g, Handle h, Info *info) {
    ALONE;
    Pin *p = (Pin *)h.h;
    REQUIRE(p->session == g);
    *info = (Info){p->addr, p->size, GPU_PAGE, .mapped = p->map != NULL, .wc = p->map && mapping_type == WRITE_COMBINED};
    return fails() ? EIO : 0;
}

#ifndef NO_INFO_V2
EXPORT int gdr_get_info_v2(Session *g, Handle h, Info2 *info) {
    int result = gdr_get_info(g, h, (Info *)info);
    info->type = ((Pin *)h.h)->map ? mapping_type : UNMAPPED;
    return result;
}
#endif

static int copy(const Pin *p, const char *mapped, void *dst, const void *src, size_t size) {
    // On x86 the real library aborts for any other type.
    REQUIRE(mapping_type == WRITE_COMBINED);
    REQUIRE(p->map && mapped >= p->map && mapped + size <= p->map + p->size);
    if (fails()) return EIO;
    __atomic_fetch_add(&copies, 1, __ATOMIC_SEQ_CST);
    memcpy(dst, src, size);
    return 0;
}

EXPORT int gdr_copy_to_mapping(Handle h, void *dst, const void *src, size_t size) { return copy((Pin *)h.h, dst, dst, src, size); }

EXPORT int gdr_copy_from_mapping(Handle h, void *dst, const void *src, size_t size) { return copy((Pin *)h.h, src, dst, src, size); }

EXPORT long standin_set(const char *name, long value) {
#define SET(setting) if (!strcmp(name, #setting)) return setting = value, true;
    SETTINGS(SET)
    return false;
}

EXPORT long standin_failure_pending(void) { return countdown > 0; }

EXPORT long standin_copies(void) { return copies; }

EXPORT void standin_live(char *out, long size) {
    if (sessions || pins) snprintf(out, size, "session:%ld pin:%ld", sessions, pins);
}

EXPORT void standin_take_violations(char *out, long size) {
    snprintf(out, size, "%s", violations);
    violations[0] = 0;
}
