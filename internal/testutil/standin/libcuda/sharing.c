// Pages as descriptors, and legacy IPC. A handle names an allocation of this process, which the real driver refuses.
#include "multicast.h"
#include <fcntl.h>
#include <sys/stat.h>

// The header does not promise that the descriptor is close-on-exec.
static int cuMemExportToShareableHandle(int *fd, Object *page, int type, uint64_t flags) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(by_handle(PAGE, page) && type && page->page.handle_types == (unsigned)type && !flags, INVALID_VALUE);
    if (type == FABRIC) return name_on_fabric((uint64_t *)fd, page->page.fd), OK;
    return (*fd = dup(page->page.fd)) < 0 ? OUT_OF_MEMORY : OK;
}
PROVIDE(cuMemExportToShareableHandle, 10020)

static bool on_hidden_gpu(const struct stat *file) {
    struct stat other;
    EACH(o, PAGE)
        if (hidden_peers && !OWNED(o) && !fstat(o->page.fd, &other) && other.st_ino == file->st_ino) return true;
    return false;
}

static int cuMemImportFromShareableHandle(Object **page, intptr_t fd, int type) {
    ENTER(IN_CONTEXT | UNSAFE);
    struct stat file;
    if (type == FABRIC && (fd = find_on_fabric((const uint64_t *)fd)) < 0) return INVALID_HANDLE;
    REQUIRE((type == DESCRIPTOR || type == FABRIC) && fd == (int)fd && !fstat(fd, &file) && file.st_size > 0, INVALID_VALUE);
    if (on_hidden_gpu(&file)) return INVALID_DEVICE;
    int kept = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (kept < 0) return OUT_OF_MEMORY;
    *page = create(PAGE, current()->gpu, 0, file.st_size);
    (*page)->page.fd = kept;
    return OK;
}
PROVIDE(cuMemImportFromShareableHandle, 10020)

// Each word differs, so that one passed in the wrong place shows.
typedef struct { uint64_t words[8]; } IpcHandle;

static IpcHandle handle_of(uintptr_t base) {
    IpcHandle handle;
    for (int i = 0; i < 8; i++) handle.words[i] = base + i;
    return handle;
}

static int cuIpcGetMemHandle(IpcHandle *handle, uintptr_t base) {
    ENTER(IN_CONTEXT | UNSAFE);
    Object *o = by_address(GPU_BLOCK, base);
    REQUIRE(!no_ipc && OWNED(o) && o->addr == base, INVALID_VALUE);
    *handle = handle_of(base);
    return OK;
}
PROVIDE(cuIpcGetMemHandle, 4010)

static int cuIpcOpenMemHandle(uintptr_t *base, IpcHandle handle, unsigned flags) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(flags == 1, INVALID_VALUE);
    Object *o = by_address(GPU_BLOCK, handle.words[0]);
    if (!o) return INVALID_VALUE;
    IpcHandle whole = handle_of(o->addr);
    REQUIRE(!memcmp(&handle, &whole, sizeof handle), INVALID_VALUE);
    *base = create(OPENED, current()->gpu, o->addr, o->size)->addr;
    return OK;
}
OTHER_ABI(cuIpcOpenMemHandle, 4010)
PROVIDE(cuIpcOpenMemHandle, 11000)

static int cuIpcCloseMemHandle(uintptr_t base) {
    ENTER(IN_CONTEXT | UNSAFE);
    Object *o = by_address(OPENED, base);
    REQUIRE(OWNED(o) && o->addr == base && !in_use(base, o->size), INVALID_VALUE);
    destroy(o);
    return OK;
}
PROVIDE(cuIpcCloseMemHandle, 4010)
