// Direct, managed and pinned memory. All of it is sparse host memory.
#include "standin.h"

size_t gpu_bytes_free(int gpu) {
    size_t left = GPU_MEMORY;
    for (Object *o = objects; o; o = o->next)
        if (o->gpu == gpu && (o->kind == GPU_BLOCK || o->kind == POOL_BLOCK || o->kind == PAGE)) left -= o->size;
    return left;
}

int map_anonymous(uintptr_t *addr, size_t size, size_t align, int protection) {
    size_t page = getpagesize(), whole = (size + page - 1) / page * page;
    char *base = mmap(NULL, whole + align, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) return OUT_OF_MEMORY;
    size_t head = align ? -(uintptr_t)base % align : 0;
    if (head) munmap(base, head);
    if (align) munmap(base + head + whole, align - head);
    *addr = (uintptr_t)base + head;
    return OK;
}

static Object *memory_at(uintptr_t addr) {
    for (Object *o = objects; o; o = o->next)
        if (o->kind <= MAPPING && addr - o->addr < o->size) return o;
    return NULL;
}

// Work may span adjacent mappings, but no other two allocations or registrations.
bool reachable(uintptr_t addr, size_t size) {
    Object *o = memory_at(addr);
    for (; o && o->kind == MAPPING; o = by_address(MAPPING, o->addr + o->size)) {
        if (!o->mapping.granted || !OWNED(o)) return false;
        if (addr + size <= o->addr + o->size) return true;
    }
    if (!o || (o->kind == POOL_BLOCK && o->block.freed)) return false;
    return addr + size <= o->addr + o->size && (OWNED(o) || (o->kind != GPU_BLOCK && o->kind != POOL_BLOCK));
}

static int allocate(Kind kind, uintptr_t *addr, size_t size) {
    REQUIRE(size > 0, INVALID_VALUE);
    TRY(map_anonymous(addr, size, 0, PROT_READ | PROT_WRITE));
    create(kind, current()->gpu, *addr, size);
    return OK;
}

static int release(Object *o, uintptr_t addr) {
    REQUIRE(OWNED(o) && o->addr == addr, INVALID_VALUE);
    REQUIRE(!in_use(addr, o->size), INVALID_VALUE);
    if (o->kind != REGISTRATION) munmap((void *)addr, o->size);
    destroy(o);
    return OK;
}

static int cuMemGetInfo(size_t *left, size_t *total) {
    ENTER(IN_CONTEXT | UNSAFE);
    *left = gpu_bytes_free(current()->gpu), *total = GPU_MEMORY;
    return OK;
}
OTHER_ABI(cuMemGetInfo, 2000)
PROVIDE(cuMemGetInfo, 3020)

static int cuMemAlloc(uintptr_t *addr, size_t size) {
    ENTER(IN_CONTEXT | UNSAFE);
    return size > gpu_bytes_free(current()->gpu) ? OUT_OF_MEMORY : allocate(GPU_BLOCK, addr, size);
}
OTHER_ABI(cuMemAlloc, 2000)
PROVIDE(cuMemAlloc, 3020)

static int cuMemFree(uintptr_t addr) {
    ENTER(IN_CONTEXT | UNSAFE);
    return release(by_address(GPU_BLOCK, addr) ?: by_address(MANAGED_BLOCK, addr), addr);
}
OTHER_ABI(cuMemFree, 2000)
PROVIDE(cuMemFree, 3020)

static int cuMemAllocManaged(uintptr_t *addr, size_t size, unsigned flags) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(flags == 1 && !no_managed, INVALID_VALUE);
    return allocate(MANAGED_BLOCK, addr, size);
}
PROVIDE(cuMemAllocManaged, 6000)

static int check_managed(uintptr_t addr, size_t size, int processor) {
    REQUIRE(by_address(MANAGED_BLOCK, addr) && reachable(addr, size), INVALID_VALUE);
    REQUIRE(processor == -1 || processor == current()->gpu, INVALID_DEVICE);
    return OK;
}

static int cuMemPrefetchAsync(uintptr_t addr, size_t size, int processor, void *stream) {
    ENTER(IN_CONTEXT);
    REQUIRE(queue_of(stream), INVALID_HANDLE);
    return check_managed(addr, size, processor);
}
PROVIDE(cuMemPrefetchAsync, 8000)
OTHER_ABI(cuMemPrefetchAsync, 12020)

static int cuMemAdvise(uintptr_t addr, size_t size, int advice, int processor) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(advice >= 1 && advice <= 6, INVALID_VALUE);
    return check_managed(addr, size, processor);
}
PROVIDE(cuMemAdvise, 8000)
OTHER_ABI(cuMemAdvise, 12020)

enum { PORTABLE_AND_MAPPED = 3 };

static int cuMemHostAlloc(uintptr_t *addr, size_t size, unsigned flags) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(flags == PORTABLE_AND_MAPPED, INVALID_VALUE);
    return allocate(HOST_BLOCK, addr, size);
}
PROVIDE(cuMemHostAlloc, 2020)

static int cuMemFreeHost(uintptr_t addr) {
    ENTER(IN_CONTEXT | UNSAFE);
    return release(by_address(HOST_BLOCK, addr), addr);
}
PROVIDE(cuMemFreeHost, 2000)

static bool mapped(uintptr_t addr, size_t size) { return !msync((void *)addr, size, MS_ASYNC); }

static int cuMemHostRegister(uintptr_t addr, size_t size, unsigned flags) {
    ENTER(IN_CONTEXT | UNSAFE);
    TRY(register_result);
    REQUIRE(flags == PORTABLE_AND_MAPPED && size % getpagesize() == 0 && mapped(addr, size), INVALID_VALUE);
    REQUIRE(!largest_registration || size <= (size_t)largest_registration, INVALID_VALUE);
    EACH(o, REGISTRATION) REQUIRE(!overlaps(addr, size, o->addr, o->size), ALREADY_REGISTERED);
    create(REGISTRATION, current()->gpu, addr, size);
    return OK;
}
OTHER_ABI(cuMemHostRegister, 4000)
PROVIDE(cuMemHostRegister, 6050)

static int cuMemHostUnregister(uintptr_t addr) {
    ENTER(IN_CONTEXT | UNSAFE);
    Object *o = by_address(REGISTRATION, addr);
    REQUIRE(o && mapped(o->addr, o->size), NOT_REGISTERED);
    return release(o, addr);
}
PROVIDE(cuMemHostUnregister, 4000)

static int cuMemHostGetDevicePointer(uintptr_t *out, uintptr_t addr, unsigned flags) {
    ENTER(IN_CONTEXT);
    REQUIRE(flags == 0 && by_address(REGISTRATION, addr), INVALID_VALUE);
    *out = alias_registered ? addr ^ ALIAS : addr;
    return OK;
}
OTHER_ABI(cuMemHostGetDevicePointer, 2020)
PROVIDE(cuMemHostGetDevicePointer, 3020)

static int cuPointerGetAttributes(unsigned count, const int *attributes, int **values, uintptr_t addr) {
    enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3, HOST_POINTER = 4, IS_MANAGED = 8, ORDINAL = 9, POOL_HANDLE = 17, HOST = 1, DEVICE = 2 };
    ENTER(IN_CONTEXT);
    if (alias_registered && by_address(REGISTRATION, addr ^ ALIAS)) addr ^= ALIAS;
    Object *o = memory_at(addr);
    bool on_host = o && (o->kind == HOST_BLOCK || o->kind == REGISTRATION);
    for (unsigned i = 0; i < count; i++) switch (attributes[i]) {
        case MEMORY_TYPE: *values[i] = !o ? 0 : on_host ? HOST : DEVICE; break;
        case DEVICE_POINTER: *(uintptr_t *)values[i] = !o ? 0 : alias_registered && o->kind == REGISTRATION ? addr ^ ALIAS : addr; break;
        case HOST_POINTER: *(uintptr_t *)values[i] = on_host || (o && o->kind == MANAGED_BLOCK) ? addr : 0; break;
        case IS_MANAGED: *values[i] = o && o->kind == MANAGED_BLOCK; break;
        case POOL_HANDLE: *(Object **)values[i] = o && o->kind == POOL_BLOCK ? o->block.pool : NULL; break;
        case ORDINAL: *values[i] = o ? o->gpu : -2; break;
        default: return violation(__func__, "a known attribute", INVALID_VALUE);
    }
    return OK;
}
PROVIDE(cuPointerGetAttributes, 7000)
