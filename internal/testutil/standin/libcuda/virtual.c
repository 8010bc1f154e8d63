// Virtual memory. A page is a memfd.
#include "multicast.h"

typedef struct {
    int type;
    unsigned handle_types;
    Location location;
    void *win32;
    uint8_t compression, rdma;
    uint16_t usage;
    uint32_t reserved;
} AllocationProp;
typedef struct { Location location; int flags; } AccessDesc;

#define ENTER_VMM ENTER(IN_CONTEXT | UNSAFE); REQUIRE(!no_vmm, NOT_SUPPORTED)

static bool whole(size_t n) { return n && n % GRANULARITY == 0; }

static bool valid(const AllocationProp *p) {
    return p->type == 1 && p->location.type == 1 && p->location.id < gpus && !p->win32 && !p->compression &&
           p->rdma <= !no_rdma && !p->usage && !p->reserved;
}

static bool has_mappings(uintptr_t addr, size_t size) {
    EACH(o, MAPPING) if (overlaps(addr, size, o->addr, o->size)) return true;
    return false;
}

static bool is_run_of_mappings(uintptr_t addr, size_t size) {
    uintptr_t at = addr;
    for (Object *o; at < addr + size && (o = by_address(MAPPING, at)) && o->addr == at && OWNED(o);) at += o->size;
    return size && at == addr + size;
}

static int cuMemGetAllocationGranularity(size_t *out, const AllocationProp *prop, int option) {
    ENTER(ANYWHERE);
    REQUIRE(!no_vmm && valid(prop) && (option == 0 || option == 1), INVALID_VALUE);
    *out = GRANULARITY;
    return OK;
}
PROVIDE(cuMemGetAllocationGranularity, 10020)

static int cuMemAddressReserve(uintptr_t *addr, size_t size, size_t align, uintptr_t hint, uint64_t flags) {
    ENTER_VMM;
    REQUIRE(whole(size) && !(align & (align - 1)) && !hint && !flags, INVALID_VALUE);
    TRY(map_anonymous(addr, size, align > GRANULARITY ? align : GRANULARITY, PROT_NONE));
    create(RESERVATION, current()->gpu, *addr, size);
    return OK;
}
PROVIDE(cuMemAddressReserve, 10020)

static int cuMemAddressFree(uintptr_t addr, size_t size) {
    ENTER_VMM;
    Object *o = by_address(RESERVATION, addr);
    REQUIRE(o && o->addr == addr && o->size == size && !has_mappings(addr, size), INVALID_VALUE);
    munmap((void *)addr, size);
    destroy(o);
    return OK;
}
PROVIDE(cuMemAddressFree, 10020)

static int cuMemCreate(Object **page, size_t size, const AllocationProp *prop, uint64_t flags) {
    ENTER_VMM;
    REQUIRE(whole(size) && valid(prop) && prop->location.id == current()->gpu && !flags, INVALID_VALUE);
    TRY(admit_handle_types(prop->handle_types));
    if (size > gpu_bytes_free(current()->gpu)) return OUT_OF_MEMORY;
    int fd = memfd_create("standin-page", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, size)) return close(fd), OUT_OF_MEMORY;
    *page = create(PAGE, current()->gpu, 0, size);
    (*page)->page.fd = fd;
    (*page)->page.handle_types = prop->handle_types;
    (*page)->page.rdma = prop->rdma;
    return OK;
}
PROVIDE(cuMemCreate, 10020)

static int cuMemRelease(Object *page) {
    ENTER_VMM;
    REQUIRE(by_handle(PAGE, page), INVALID_VALUE);
    close(page->page.fd);
    destroy(page);
    return OK;
}
PROVIDE(cuMemRelease, 10020)

static int cuMemMap(uintptr_t addr, size_t size, size_t offset, Object *page, uint64_t flags) {
    ENTER_VMM;
    Object *range = by_address(RESERVATION, addr);
    REQUIRE(by_handle(PAGE, page) && size == page->size && !offset && !flags, INVALID_VALUE);
    REQUIRE(whole(addr) && range && addr + size <= range->addr + range->size, INVALID_VALUE);
    REQUIRE(!has_mappings(addr, size), INVALID_VALUE);
    TRY(admit_mapping(team_of(page->page.fd), addr));
    if (mmap((void *)addr, size, PROT_NONE, MAP_SHARED | MAP_FIXED, page->page.fd, 0) == MAP_FAILED) return OUT_OF_MEMORY;
    Object *o = create(MAPPING, page->gpu, addr, size);
    o->mapping.team = team_of(page->page.fd);
    o->mapping.handle_types = page->page.handle_types;
    o->mapping.rdma = page->page.rdma;
    return OK;
}
PROVIDE(cuMemMap, 10020)

static int cuMemSetAccess(uintptr_t addr, size_t size, const AccessDesc *access, size_t count) {
    ENTER_VMM;
    REQUIRE(count == 1 && access->location.type == 1 && (access->flags == 1 || access->flags == 3), INVALID_VALUE);
    REQUIRE(is_run_of_mappings(addr, size), INVALID_VALUE);
    if (access->location.id != current()->gpu) return grant_to_peer(addr, size, access->location.id, access->flags == 3);
    EACH(o, MAPPING) if (overlaps(addr, size, o->addr, o->size)) o->mapping.granted = true, o->mapping.read_only = access->flags == 1;
    return mprotect((void *)addr, size, access->flags == 3 ? PROT_READ | PROT_WRITE : PROT_READ) ? OUT_OF_MEMORY : OK;
}
PROVIDE(cuMemSetAccess, 10020)

static int cuMemUnmap(uintptr_t addr, size_t size) {
    ENTER_VMM;
    REQUIRE(is_run_of_mappings(addr, size), INVALID_VALUE);
    REQUIRE(!in_use(addr, size), INVALID_VALUE);
    for (uintptr_t at = addr; at < addr + size;) {
        Object *o = by_address(MAPPING, at);
        at += o->size;
        destroy(o);
    }
    mmap((void *)addr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return OK;
}
PROVIDE(cuMemUnmap, 10020)

static int cuPointerGetAttribute(int *value, int attribute, uintptr_t addr) {
    enum { RDMA_CAPABLE = 15 };
    ENTER(IN_CONTEXT);
    Object *o = by_address(MAPPING, addr);
    REQUIRE(o && attribute == RDMA_CAPABLE, INVALID_VALUE);
    *value = o->mapping.rdma;
    return OK;
}
PROVIDE(cuPointerGetAttribute, 4000)

// The handle can only be described and released.
static int cuMemRetainAllocationHandle(Object **page, uintptr_t addr) {
    ENTER_VMM;
    Object *o = by_address(MAPPING, addr);
    if (!o) return INVALID_VALUE;
    *page = create(PAGE, o->gpu, 0, 0);
    (*page)->page.fd = -1;
    (*page)->page.handle_types = o->mapping.handle_types;
    return OK;
}
PROVIDE(cuMemRetainAllocationHandle, 11000)

static int cuMemGetAllocationPropertiesFromHandle(AllocationProp *prop, Object *page) {
    ENTER_VMM;
    REQUIRE(by_handle(PAGE, page), INVALID_VALUE);
    *prop = (AllocationProp){.type = 1, .handle_types = page->page.handle_types, .location = {1, page->gpu}};
    return OK;
}
PROVIDE(cuMemGetAllocationPropertiesFromHandle, 10020)
