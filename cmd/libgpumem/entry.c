//go:build linux && cgo

// The exported functions. They keep out of Go where it cannot run, and hold what is a thread's own.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "_cgo_export.h"
#include "internal.h"

static const char *_Atomic unavailable; // why, once Go may no longer be entered
static _Thread_local const char *last_error = "";
static pthread_key_t owned_error; // frees a thread's text as it ends

static free_queue queue;
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;

static void note_fork(void) {
    unavailable = "gpumem: it cannot be used in a forked child; start the process with spawn or exec instead";
}

// Go relies for good on the signal stack that a thread has at its first call, and dies of a signal once that is gone. Python's
// faulthandler removes the main thread's before the last tensors are freed, but only if it is still its own.
static void keep_signal_stack(void) {
    stack_t stack;
    if (syscall(SYS_gettid) != getpid() || sigaltstack(NULL, &stack) || stack.ss_flags) return;
    if ((stack.ss_sp = malloc(stack.ss_size))) sigaltstack(&stack, NULL);
}

static bool may_enter_go(void) {
    static _Thread_local bool has_entered;
    if (unavailable) return false;
    if (!has_entered) has_entered = true, keep_signal_stack();
    return true;
}

static void note_exit(int status, void *unused) {
    (void)unused;
    if (!may_enter_go()) return;
    gpumem_go_leave_groups(status);
    gpumem_go_leave_budgets();
    gpumem_go_complete_frees(); // so that a recording has them
    unavailable = "gpumem: the process is exiting";
}

// The thread's later destructors may still ask for the text.
static void drop_last_error(void *text) {
    last_error = "";
    free(text);
}

__attribute__((constructor)) static void set_up(void) {
    pthread_key_create(&owned_error, drop_last_error);
    pthread_atfork(NULL, NULL, note_fork);
}

void watch_exit(void) { on_exit(note_exit, NULL); }

free_queue *queued_frees(void) { return &queue; }

void set_last_error(char *text) {
    free(pthread_getspecific(owned_error));
    pthread_setspecific(owned_error, text);
    last_error = text;
}

uint32_t gpumem_abi_version(void) { return GPUMEM_ABI_MAJOR * 1000 + GPUMEM_ABI_MINOR; }

const char *gpumem_last_error(void) { return last_error; }

gpumem_status gpumem_free(void *ptr) { return !ptr || !may_enter_go() ? GPUMEM_OK : gpumem_go_free((uintptr_t)ptr); }

void gpumem_free_later(void *ptr, gpumem_device device, gpumem_stream current) {
    if (!ptr || !may_enter_go()) return;
    pthread_mutex_lock(&queue_lock);
    if (queue.added - __atomic_load_n(&queue.completed, __ATOMIC_ACQUIRE) == QUEUE_LENGTH) gpumem_go_complete_frees();
    __auto_type entry = &queue.entries[queue.added % QUEUE_LENGTH];
    entry->ptr = (uintptr_t)ptr, entry->current = (uintptr_t)current, entry->device = device;
    __atomic_store_n(&queue.added, queue.added + 1, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&queue_lock);
}

static gpumem_status refuse(void) {
    last_error = unavailable;
    return GPUMEM_UNAVAILABLE;
}

// Addresses and streams cross as integers, since Go checks what a pointer points at.
#define FORWARD(name, parameters, ...) \
    gpumem_status gpumem_##name parameters { return may_enter_go() ? gpumem_go_##name(__VA_ARGS__) : refuse(); }

// The same, for a function whose *ptr is NULL unless it succeeds.
#define FORWARD_ALLOC(name, parameters, ...) \
    gpumem_status gpumem_##name parameters { \
        if (ptr) *ptr = NULL; \
        return may_enter_go() ? gpumem_go_##name(__VA_ARGS__, (uintptr_t *)ptr) : refuse(); \
    }

FORWARD(device_open, (const char *name, gpumem_device *device), name, device)
FORWARD(device_describe, (gpumem_device device, gpumem_device_info *info), device, info)
FORWARD(device_set_limit, (gpumem_device device, size_t limit), device, limit)
FORWARD(device_allow_peer, (gpumem_device device, gpumem_device peer), device, peer)
FORWARD(device_trim, (gpumem_device device), device)
FORWARD(device_get_stats, (gpumem_device device, gpumem_device_stats *stats), device, stats)
FORWARD(device_reset_stats, (gpumem_device device, uint32_t flags), device, flags)
FORWARD(device_serve_page, (gpumem_device device, const char *address, const char **url), device, address, url)
FORWARD(pool_create, (gpumem_device device, const gpumem_pool_config *config, gpumem_pool *pool), device, config, pool)
FORWARD(pool_close, (gpumem_pool pool), pool)
FORWARD(pool_set_limit, (gpumem_pool pool, size_t limit), pool, limit)
FORWARD(pool_trim, (gpumem_pool pool, size_t keep), pool, keep)
FORWARD(pool_sleep, (gpumem_pool pool, uint32_t flags), pool, flags)
FORWARD(pool_wake, (gpumem_pool pool), pool)
FORWARD(pool_set_unchanged, (gpumem_pool pool, int32_t unchanged), pool, unchanged)
FORWARD(device_join_budget, (gpumem_device device, const char *socket, const gpumem_member_config *config), device, socket, config)
FORWARD(turn_request, (gpumem_device device, gpumem_turn outer, gpumem_turn *turn), device, outer, turn)
FORWARD(turn_wait, (gpumem_turn turn, uint32_t timeout_ms), turn, timeout_ms)
FORWARD(turn_end, (gpumem_turn turn), turn)
FORWARD(pool_get_stats, (gpumem_pool pool, gpumem_pool_stats *stats), pool, stats)
FORWARD_ALLOC(alloc, (gpumem_pool pool, size_t size, size_t alignment, gpumem_stream stream, void **ptr),
        pool, size, alignment, (uintptr_t)stream)
FORWARD(record_stream, (void *ptr, gpumem_stream stream), (uintptr_t)ptr, (uintptr_t)stream)
FORWARD(find_block, (const void *ptr, gpumem_block *block), (uintptr_t)ptr, block)
FORWARD(list_blocks, (gpumem_device device, gpumem_graph_pool graph_pool, gpumem_block *blocks, size_t capacity, size_t *count),
        device, graph_pool, blocks, capacity, count)
FORWARD(stream_adopt, (gpumem_device device, gpumem_stream stream, uint32_t flags), device, (uintptr_t)stream, flags)
FORWARD(stream_forget, (gpumem_device device, gpumem_stream stream), device, (uintptr_t)stream)
FORWARD(stream_link, (gpumem_device device, gpumem_stream first, gpumem_stream second),
        device, (uintptr_t)first, (uintptr_t)second)
FORWARD(graph_pool_create, (gpumem_device device, gpumem_graph_pool *graph_pool), device, graph_pool)
FORWARD(graph_pool_begin, (gpumem_graph_pool graph_pool), graph_pool)
FORWARD(graph_pool_end, (gpumem_graph_pool graph_pool), graph_pool)
FORWARD_ALLOC(graph_alloc, (gpumem_graph_pool graph_pool, gpumem_pool pool, size_t size, size_t alignment, gpumem_stream stream, void **ptr),
        graph_pool, pool, size, alignment, (uintptr_t)stream)
FORWARD(graph_pool_restore, (gpumem_graph_pool graph_pool, const gpumem_block *blocks, size_t count),
        graph_pool, blocks, count)
FORWARD(graph_pool_close, (gpumem_graph_pool graph_pool), graph_pool)
FORWARD(model_open, (const char *path, const gpumem_model_config *config, gpumem_model *model), path, config, model)
FORWARD(model_cancel, (gpumem_model model), model)
FORWARD(model_close, (gpumem_model model), model)
FORWARD(model_describe, (gpumem_model model, gpumem_model_info *info), model, info)
FORWARD(model_tensor, (gpumem_model model, size_t index, gpumem_tensor_info *info), model, index, info)
FORWARD(model_load, (gpumem_model model, gpumem_pool pool, const size_t *indexes, size_t count, void **ptrs),
        model, pool, indexes, count, (uintptr_t *)ptrs)
FORWARD(model_load_into, (gpumem_model model, gpumem_device device, gpumem_stream stream, const size_t *indexes, size_t count, void *const *ptrs),
        model, device, (uintptr_t)stream, indexes, count, (uintptr_t *)ptrs)
FORWARD(group_join, (const gpumem_group_config *config, gpumem_group *group), config, group)
FORWARD(group_describe, (gpumem_group group, gpumem_group_info *info), group, info)
FORWARD(group_barrier, (gpumem_group group), group)
FORWARD(group_check, (gpumem_group group), group)
FORWARD(group_fail, (gpumem_group group, const char *reason), group, reason)
FORWARD(group_close, (gpumem_group group), group)
FORWARD(multicast_create, (gpumem_group group, const gpumem_multicast_config *config, gpumem_multicast *memory), group, config, memory)
FORWARD_ALLOC(multicast_address, (gpumem_multicast memory, int32_t rank, size_t offset, size_t size, void **ptr),
        memory, rank, offset, size)
FORWARD(multicast_describe, (gpumem_multicast memory, gpumem_multicast_info *info), memory, info)
FORWARD(multicast_close, (gpumem_multicast memory), memory)
FORWARD(userbuf_create, (gpumem_group group, const gpumem_userbuf_config *config, gpumem_multicast *pool), group, config, pool)
FORWARD_ALLOC(userbuf_acquire, (gpumem_multicast pool, size_t size, gpumem_stream stream, uint64_t capture_key, void **ptr),
        pool, size, (uintptr_t)stream, capture_key)
FORWARD(userbuf_release, (gpumem_multicast pool, void *ptr, gpumem_stream stream), pool, (uintptr_t)ptr, (uintptr_t)stream)
FORWARD(multicast_signal, (gpumem_multicast memory, gpumem_stream stream, int32_t to), memory, (uintptr_t)stream, to)
FORWARD(multicast_wait, (gpumem_multicast memory, gpumem_stream stream, int32_t from), memory, (uintptr_t)stream, from)
FORWARD(multicast_barrier, (gpumem_multicast memory, gpumem_stream stream), memory, (uintptr_t)stream)
FORWARD(all_reduce, (gpumem_multicast memory, gpumem_stream stream, const gpumem_tensor *x), memory, (uintptr_t)stream, x)
FORWARD(broadcast, (gpumem_multicast memory, gpumem_stream stream, const gpumem_tensor *x, int32_t root),
        memory, (uintptr_t)stream, x, root)
FORWARD(all_gather, (gpumem_multicast memory, gpumem_stream stream, const gpumem_tensor *x), memory, (uintptr_t)stream, x)
FORWARD(all_reduce_norm, (gpumem_multicast memory, gpumem_stream stream, const gpumem_norm *norm), memory, (uintptr_t)stream, norm)
FORWARD(gather_residual, (gpumem_multicast memory, gpumem_stream stream, const gpumem_tensor *residual),
        memory, (uintptr_t)stream, residual)
FORWARD(block_scales_size, (size_t tokens, size_t hidden, size_t *size), tokens, hidden, size)
