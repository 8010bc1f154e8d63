// Devices, and each thread's stack of contexts.
#include "multicast.h"
#include <stdio.h>

Context contexts[MAX_GPUS];
static __thread Context *stack[8];
static __thread int depth;

Context *current(void) { return depth ? stack[depth - 1] : NULL; }

#define ENTER_DEVICE(gpu) ENTER(ANYWHERE); REQUIRE(gpu >= 0 && gpu < gpus, INVALID_DEVICE)

static int cuDeviceGetCount(int *count) {
    ENTER(ANYWHERE);
    *count = gpus;
    return OK;
}
PROVIDE(cuDeviceGetCount, 2000)

static int cuDeviceGet(int *gpu, int ordinal) {
    ENTER_DEVICE(ordinal);
    *gpu = ordinal;
    return OK;
}
PROVIDE(cuDeviceGet, 2000)

static int cuDeviceGetName(char *name, int size, int gpu) {
    ENTER_DEVICE(gpu);
    snprintf(name, size, "Stand-in %d (not a GPU)", gpu);
    return OK;
}
PROVIDE(cuDeviceGetName, 2000)

static int cuDeviceGetUuid(unsigned char *uuid, int gpu) {
    ENTER_DEVICE(gpu);
    for (int i = 0; i < 16; i++) uuid[i] = gpu * 16 + i;
    return OK;
}
OTHER_ABI(cuDeviceGetUuid, 9020)
PROVIDE(cuDeviceGetUuid, 11040)

static int cuDeviceGetPCIBusId(char *id, int size, int gpu) {
    ENTER_DEVICE(gpu);
    snprintf(id, size, "FFFF:F%d:00.0", one_bus ? 0 : gpu);
    return OK;
}
PROVIDE(cuDeviceGetPCIBusId, 4010)

static int cuDeviceTotalMem(size_t *bytes, int gpu) {
    ENTER_DEVICE(gpu);
    *bytes = GPU_MEMORY;
    return OK;
}
OTHER_ABI(cuDeviceTotalMem, 2000)
PROVIDE(cuDeviceTotalMem, 3020)

static int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
    enum { PITCH = 11, UNIFIED = 41, MANAGED = 83, CONCURRENT_MANAGED = 89, VMM = 102, DESCRIPTORS = 103, POOLS = 115, IPC = 125 };
    enum { MULTIPROCESSORS = 16, COMPUTE_MAJOR = 75, RDMA_WITH_VMM = 110, RDMA = 116 };
    ENTER_DEVICE(gpu);
    switch (attribute) {
    case PITCH: *value = MAX_PITCH; return OK;
    case MULTIPROCESSORS: *value = 132; return OK;
    case COMPUTE_MAJOR: *value = ampere_gpus >> gpu & 1 ? 8 : 9; return OK;
    case UNIFIED: case MANAGED: *value = 1; return OK;
    case CONCURRENT_MANAGED: *value = !no_managed; return OK;
    case VMM: case DESCRIPTORS: *value = !no_vmm; return OK;
    case POOLS: *value = !no_pools; return OK;
    case RDMA: *value = 1; return OK;
    case RDMA_WITH_VMM: *value = !no_rdma; return OK;
    case IPC: *value = !no_ipc; return OK;
    }
    if (numa_attribute(attribute, value) || fabric_attribute(attribute, value)) return OK;
    return violation(__func__, "a known attribute", INVALID_VALUE);
}
PROVIDE(cuDeviceGetAttribute, 2000)

static int cuDevicePrimaryCtxRetain(Context **out, int gpu) {
    ENTER_DEVICE(gpu);
    *out = &contexts[gpu];
    contexts[gpu].gpu = gpu;
    contexts[gpu].retained++;
    return OK;
}
PROVIDE(cuDevicePrimaryCtxRetain, 7000)

static int cuDevicePrimaryCtxRelease(int gpu) {
    ENTER_DEVICE(gpu);
    REQUIRE(contexts[gpu].retained > 0, INVALID_CONTEXT);
    contexts[gpu].retained--;
    return OK;
}
OTHER_ABI(cuDevicePrimaryCtxRelease, 7000)
PROVIDE(cuDevicePrimaryCtxRelease, 11000)

static int cuCtxPushCurrent(Context *context) {
    ENTER(ANYWHERE);
    REQUIRE(context && context->retained && depth < 8, INVALID_CONTEXT);
    stack[depth++] = context;
    return OK;
}
OTHER_ABI(cuCtxPushCurrent, 2000)
PROVIDE(cuCtxPushCurrent, 4000)

static int cuCtxPopCurrent(Context **out) {
    ENTER(RESTORES);
    REQUIRE(depth > 0, INVALID_CONTEXT);
    if (out) *out = current();
    depth--;
    return OK;
}
OTHER_ABI(cuCtxPopCurrent, 2000)
PROVIDE(cuCtxPopCurrent, 4000)

static int cuCtxGetCurrent(Context **out) {
    ENTER(ANYWHERE);
    *out = current();
    return OK;
}
PROVIDE(cuCtxGetCurrent, 4000)

static int cuCtxSetCurrent(Context *context) {
    ENTER(RESTORES);
    if (depth) depth--;
    if (context) stack[depth++] = context;
    return OK;
}
PROVIDE(cuCtxSetCurrent, 4000)

EXPORT long standin_current_gpu(void) { return current() ? current()->gpu : -1; }
