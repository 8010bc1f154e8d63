// What the stand-in for NCCL needs to know. These calls are not counted and cannot be made to fail.
#include "standin.h"

typedef struct { bool mapped, exportable, pooled; unsigned open_to; uintptr_t end; } Facts;

EXPORT void standin_facts(uintptr_t addr, Facts *out) {
    LOCKED;
    Object *o = by_address(MAPPING, addr);
    *out = (Facts){.pooled = by_address(POOL_BLOCK, addr) != NULL};
    if (o) *out = (Facts){true, o->mapping.handle_types != 0, false, o->mapping.peers | 1u << o->gpu, o->addr + o->size};
}

EXPORT int standin_bus(const Context *context) {
    LOCKED;
    return one_bus ? 0 : context->gpu;
}
