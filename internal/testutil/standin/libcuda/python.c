// The calls that only the Python client makes. Most are others in a simpler form.
#include "standin.h"

int cuGetProcAddress_v2(const char *name, void **out, int wanted, uint64_t flags, int *status);

static void *find(const char *name, int since) {
    void *function = NULL;
    cuGetProcAddress_v2(name, &function, since, 1, NULL);
    return function;
}

static int cuGetErrorName(int result, const char **name) { return *name = NULL, INVALID_VALUE; }
PROVIDE(cuGetErrorName, 6000)

static int busy(Queue *only) {
    ENTER(IN_CONTEXT | UNSAFE);
    for (Queue *q = queues; q; q = q->next)
        if ((only ? q == only : q->gpu == current()->gpu) && !passed(end_of(q))) return NOT_READY;
    return OK;
}

static int drain(Queue *only) {
    int result;
    while ((result = busy(only)) == NOT_READY) usleep(100);
    return result;
}

static int cuCtxSynchronize(void) { return drain(NULL); }
PROVIDE(cuCtxSynchronize, 2000)
OTHER_ABI(cuCtxSynchronize, 13000)

static int cuStreamSynchronize(void *stream) {
    Queue *only;
    {
        ENTER_STREAM(q, stream, UNSAFE);
        only = q;
    }
    return drain(only);
}
PROVIDE(cuStreamSynchronize, 2000)

static int cuMemcpyDtoH(void *dst, uintptr_t src, size_t size) {
    TRY(cuStreamSynchronize(NULL));
    ENTER(IN_CONTEXT);
    REQUIRE(reachable(src, size), INVALID_VALUE);
    memcpy(dst, (void *)src, size);
    return OK;
}
OTHER_ABI(cuMemcpyDtoH, 2000)
PROVIDE(cuMemcpyDtoH, 3020)

#define MEM_OP(name, operation) \
    static int name(void *stream, uintptr_t addr, uint32_t value, unsigned flags) { \
        int (*batch)(void *, unsigned, void *, unsigned) = find("cuStreamBatchMemOp", 11070); \
        return batch(stream, 1, (uint64_t[6]){operation, addr, value, flags}, 0); \
    } \
    OTHER_ABI(name, 8000) \
    PROVIDE(name, 11070)
MEM_OP(cuStreamWaitValue32, 1)
MEM_OP(cuStreamWriteValue32, 2)

static int cuMemAllocAsync(uintptr_t *addr, size_t size, void *stream) {
    static Object *default_pools[MAX_GPUS];
    Object *pool;
    {
        ENTER(IN_CONTEXT);
        int gpu = current()->gpu;
        pool = default_pools[gpu] = default_pools[gpu] ?: create(POOL, gpu, 0, 0);
    }
    int (*alloc)(uintptr_t *, size_t, Object *, void *) = find("cuMemAllocFromPoolAsync", 11020);
    return alloc(addr, size, pool, stream);
}
PROVIDE(cuMemAllocAsync, 11020)

// A process that finds the library on its search path has no test to configure it.
__attribute__((constructor)) static void pose_as_one_gpu(void) { version = 13000, gpus = 1; }
