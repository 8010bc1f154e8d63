// Fabric handles and multicast objects. A call that the real driver would block in is a violation here.
#include "multicast.h"
#include <sys/stat.h>

enum { NOT_PERMITTED = 800 };
enum { ABSENT, WORKING, FAULTY }; // a faulty switch loses what it is sent, and a faulty fabric refuses pages

static Team *teams; // never freed

bool fabric_attribute(int attribute, int *value) {
    enum { FABRIC_SUPPORTED = 128, MULTICAST_SUPPORTED = 132 };
    *value = (attribute == FABRIC_SUPPORTED ? fabric_state : switch_state) != ABSENT;
    return (attribute == FABRIC_SUPPORTED && version >= 12030) || (attribute == MULTICAST_SUPPORTED && version >= 12010);
}

bool switch_loses_data(void) { return switch_state == FAULTY; }

int admit_handle_types(uint64_t types) {
    REQUIRE(types <= DESCRIPTOR || (types == FABRIC && fabric_state != ABSENT), INVALID_VALUE);
    return types == FABRIC && fabric_state == FAULTY ? NOT_PERMITTED : OK;
}

static uint64_t inode_of(int fd) {
    struct stat file;
    return fstat(fd, &file) ? 0 : file.st_ino;
}

Team *team_of(int fd) {
    Team *t = teams;
    while (t && t->inode != inode_of(fd)) t = t->next;
    return t;
}

// Each word differs, so that a handle which is cut short shows.
void name_on_fabric(uint64_t handle[8], int fd) {
    for (int i = 0; i < 8; i++) handle[i] = inode_of(fd) + i;
}

int find_on_fabric(const uint64_t handle[8]) {
    EACH(o, PAGE) {
        uint64_t name[8];
        name_on_fabric(name, o->page.fd);
        if (o->page.handle_types == FABRIC && !memcmp(name, handle, sizeof name)) return o->page.fd;
    }
    return -1;
}

typedef struct { unsigned devices; size_t size; uint64_t handle_types, flags; } TeamProp;

#define ENTER_SWITCH ENTER(IN_CONTEXT | UNSAFE); REQUIRE(switch_state != ABSENT, NOT_SUPPORTED)
#define ENTER_TEAM(t, object) \
    ENTER_SWITCH; \
    REQUIRE(by_handle(PAGE, object) && team_of(object->page.fd), INVALID_VALUE); \
    Team *t = team_of(object->page.fd)

static bool valid(const TeamProp *p) { return p->devices >= 2 && p->devices <= gpus && p->handle_types && !p->flags; }

static int cuMulticastGetGranularity(size_t *out, const TeamProp *prop, int option) {
    ENTER_SWITCH;
    REQUIRE(valid(prop) && option == 0, INVALID_VALUE);
    *out = MULTICAST_GRANULARITY;
    return OK;
}
PROVIDE(cuMulticastGetGranularity, 12010)

static int cuMulticastCreate(Object **object, const TeamProp *prop) {
    ENTER_SWITCH;
    REQUIRE(valid(prop) && prop->size && prop->size % MULTICAST_GRANULARITY == 0, INVALID_VALUE);
    TRY(admit_handle_types(prop->handle_types));
    int fd = memfd_create("standin-multicast", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, prop->size)) return close(fd), OUT_OF_MEMORY;
    Team *t = malloc(sizeof *t);
    *t = (Team){.next = teams, .inode = inode_of(fd), .devices = prop->devices};
    teams = t;
    *object = create(PAGE, current()->gpu, 0, prop->size);
    (*object)->page.fd = fd;
    (*object)->page.handle_types = prop->handle_types;
    return OK;
}
PROVIDE(cuMulticastCreate, 12010)

static bool full(const Team *t) { return __builtin_popcount(t->joined) == t->devices; }

static int cuMulticastAddDevice(Object *object, int gpu) {
    ENTER_TEAM(t, object);
    REQUIRE(gpu == current()->gpu && !(t->joined >> gpu & 1) && !full(t), INVALID_VALUE);
    t->joined |= 1 << gpu;
    return OK;
}
PROVIDE(cuMulticastAddDevice, 12010)

static bool has_slot(const Team *t) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (t->bound[gpu]) return true;
    return false;
}

static bool switch_is_full(void) {
    long taken = 0;
    for (Team *t = teams; t; t = t->next) taken += has_slot(t);
    return taken >= (switch_slots ?: 128);
}

static int cuMulticastBindMem(Object *object, size_t offset, Object *page, size_t page_offset, size_t size, uint64_t flags) {
    ENTER_TEAM(t, object);
    REQUIRE(full(t), INVALID_VALUE);
    REQUIRE(by_handle(PAGE, page) && OWNED(page) && page->page.handle_types && !team_of(page->page.fd), INVALID_VALUE);
    REQUIRE(t->joined >> page->gpu & 1 && !t->bound[page->gpu], INVALID_VALUE);
    REQUIRE(!offset && !page_offset && size == object->size && size == page->size && !flags, INVALID_VALUE);
    if (!has_slot(t) && switch_is_full()) return OUT_OF_MEMORY;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, page->page.fd, 0);
    if (memory == MAP_FAILED) return OUT_OF_MEMORY;
    t->bound[page->gpu] = create(BINDING, page->gpu, (uintptr_t)memory, size);
    return OK;
}
PROVIDE(cuMulticastBindMem, 12010)

static int cuMulticastUnbind(Object *object, int gpu, size_t offset, size_t size) {
    ENTER_TEAM(t, object);
    REQUIRE(gpu == current()->gpu && t->bound[gpu] && !offset && size == t->bound[gpu]->size, INVALID_VALUE);
    munmap((void *)t->bound[gpu]->addr, size);
    destroy(t->bound[gpu]);
    t->bound[gpu] = NULL;
    return OK;
}
PROVIDE(cuMulticastUnbind, 12010)

int admit_mapping(const Team *t, uintptr_t addr) {
    REQUIRE(!t || (full(t) && addr % MULTICAST_GRANULARITY == 0), INVALID_VALUE);
    return OK;
}
