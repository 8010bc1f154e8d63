// GPU memory as a NUMA node, and what GDRCopy needs of the driver.
#include "standin.h"

static long memory_node = -1;

EXPORT void standin_set_memory_node(const char *unused, long node) {
    LOCKED;
    (void)unused;
    memory_node = node;
}

bool numa_attribute(int attribute, int *value) {
    enum { NUMA_CONFIG = 130, NUMA_ID = 131 };
    if (version < 12020 || (attribute != NUMA_CONFIG && attribute != NUMA_ID)) return false;
    *value = attribute == NUMA_ID ? memory_node : memory_node >= 0;
    return true;
}

static int cuPointerSetAttribute(const unsigned *value, int attribute, uintptr_t addr) {
    enum { SYNC_MEMOPS = 6 };
    ENTER(IN_CONTEXT | UNSAFE);
    Object *o = by_address(GPU_BLOCK, addr);
    REQUIRE(attribute == SYNC_MEMOPS && OWNED(o) && *value <= 1, INVALID_VALUE);
    o->direct.sync_memops = *value;
    return OK;
}
PROVIDE(cuPointerSetAttribute, 6000)

// The stand-in for GDRCopy asks this, as the real one's kernel module asks the real driver.
EXPORT bool standin_pinnable(uintptr_t addr, size_t size) {
    LOCKED;
    Object *o = by_address(GPU_BLOCK, addr);
    return o && o->direct.sync_memops && addr + size <= o->addr + o->size;
}
