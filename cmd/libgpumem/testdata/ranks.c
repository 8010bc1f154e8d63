// One of two ranks that use every function for groups and collectives. Its argument names the case to run.
#define _GNU_SOURCE
#include <stdlib.h>

#include "check.h"

static gpumem_group group;
static gpumem_multicast memory, pool;
static int rank, on_host; // where the CPU may touch GPU memory

static void *at(int32_t owner, size_t offset) {
    void *ptr;
    OK(gpumem_multicast_address(memory, owner, offset, 1, &ptr));
    return ptr;
}

static gpumem_tensor vector(void *ptr, const char *dtype, int64_t count) {
    return (gpumem_tensor){sizeof(gpumem_tensor), ptr, dtype, 1, {count}};
}

static void use_plain_collectives(gpumem_multicast owner, float *values) {
    gpumem_tensor x = vector(values, "float32", 2);
    if (on_host) values[0] = values[1] = rank + 1;
    OK(gpumem_all_gather(owner, NULL, &x));
    CHECK(!on_host || (values[0] == 1 && values[1] == 2));
    OK(gpumem_all_reduce(owner, NULL, &x));
    CHECK(!on_host || (values[0] == 2 && values[1] == 4));
    if (on_host) values[0] = rank + 10;
    OK(gpumem_broadcast(owner, NULL, &x, 1));
    CHECK(!on_host || values[0] == 11);
}

static gpumem_tensor of_norm[4];

// Its tensors are 8 elements each, one after another from start.
static gpumem_norm norm_at(uint16_t *start) {
    for (int i = 0; i < 4; i++) of_norm[i] = vector(start + 8 * i, "bfloat16", 8);
    SIZED(gpumem_norm, norm);
    norm.x = &of_norm[0], norm.out = &of_norm[1], norm.weight = &of_norm[2], norm.residual = &of_norm[3];
    norm.epsilon = 1e-6f;
    return norm;
}

static void use_norm(gpumem_multicast owner, uint16_t *values) {
    enum { ONE = 0x3f80, TWO = 0x4000, THREE = 0x4040, FOUR = 0x4080 };
    for (int i = 0; on_host && i < 8; i++) values[i] = ONE, values[16 + i] = THREE, values[24 + i] = TWO;
    gpumem_norm norm = norm_at(values);
    OK(gpumem_all_reduce_norm(owner, NULL, &norm));
    OK(gpumem_gather_residual(owner, NULL, norm.residual));
    CHECK(!on_host || (values[15] == THREE && values[31] == FOUR));
}

static void collectives(void) {
    if (on_host) *(int *)at(!rank, 1000) = 5 + rank;
    OK(gpumem_multicast_signal(memory, NULL, !rank));
    OK(gpumem_multicast_wait(memory, NULL, !rank));
    CHECK(!on_host || *(int *)at(rank, 1000) == 5 + !rank);
    OK(gpumem_multicast_barrier(memory, NULL));

    void *buffer;
    OK(gpumem_userbuf_acquire(pool, 64, NULL, 0, &buffer));
    use_plain_collectives(memory, at(rank, 4));
    use_plain_collectives(pool, buffer);
    use_norm(memory, at(rank, 16));
    use_norm(pool, buffer);
    SIZED(gpumem_multicast_info, info);
    OK(gpumem_multicast_describe(pool, &info));
    CHECK(strstr(info.description, "1 of 2 slots in use"));
    OK(gpumem_multicast_describe(memory, &info));
    CHECK(strstr(info.description, "path "));
    OK(gpumem_userbuf_release(pool, buffer, NULL));

    size_t size;
    OK(gpumem_block_scales_size(129, 80, &size));
    CHECK(size == 256 * 8);
    OK(gpumem_multicast_close(memory));
    OK(gpumem_group_check(group));
    OK(gpumem_group_close(group));
    FAILS(gpumem_multicast_barrier(memory, NULL), GPUMEM_INVALID, "open multicast memory");
    FAILS(gpumem_multicast_close(pool), GPUMEM_INVALID, "open multicast memory");
    FAILS(gpumem_group_barrier(group), GPUMEM_INVALID, "open group");
}

static void bad_input(void) {
    gpumem_group other;
    gpumem_group_config config = {.struct_size = sizeof config, .flags = 64};
    FAILS(gpumem_group_join(NULL, NULL), GPUMEM_INVALID, "group is NULL");
    FAILS(gpumem_group_join(&config, &other), GPUMEM_INVALID, "0x40");
    config.flags = 0, config.device = rank ? "abacus" : NULL;
    CHECK(gpumem_group_join(&config, &other) != GPUMEM_OK && strstr(gpumem_last_error(), "abacus"));
    FAILS(gpumem_group_describe(group, NULL), GPUMEM_INVALID, "info is NULL");
    FAILS(gpumem_multicast_create(group, NULL, &other), GPUMEM_INVALID, "config is NULL");
    FAILS(gpumem_userbuf_create(group, &(gpumem_userbuf_config){0}, &other), GPUMEM_INVALID, "struct_size");
    FAILS(gpumem_multicast_describe(group, NULL), GPUMEM_INVALID, "open multicast memory");
    FAILS(gpumem_block_scales_size(SIZE_MAX, 16, &(size_t){0}), GPUMEM_INVALID, "tokens");
    FAILS(gpumem_block_scales_size(1, 16, NULL), GPUMEM_INVALID, "size is NULL");

    void *ptr = &ptr, *buffer;
    FAILS(gpumem_multicast_address(memory, 0, SIZE_MAX, 2, &ptr), GPUMEM_INVALID, "do not fit");
    CHECK(!ptr);
    FAILS(gpumem_multicast_address(memory, 0, 0, 0, NULL), GPUMEM_INVALID, "ptr is NULL");
    FAILS(gpumem_multicast_address(memory, -2, 0, 0, &ptr), GPUMEM_ERROR, "rank -2");
    if (on_host) FAILS(gpumem_multicast_address(memory, GPUMEM_ALL_RANKS, 0, 0, &ptr), GPUMEM_UNSUPPORTED, "no multicast address");
    FAILS(gpumem_multicast_address(pool, 0, 0, 0, &ptr), GPUMEM_INVALID, "pool of user buffers");
    FAILS(gpumem_multicast_signal(pool, NULL, 0), GPUMEM_INVALID, "pool of user buffers");
    FAILS(gpumem_userbuf_acquire(memory, 1, NULL, 0, &ptr), GPUMEM_INVALID, "needs a pool");
    FAILS(gpumem_userbuf_acquire(pool, 1, NULL, 0, NULL), GPUMEM_INVALID, "ptr is NULL");
    FAILS(gpumem_userbuf_acquire(pool, SIZE_MAX, NULL, 0, &ptr), GPUMEM_ERROR, "BufferSize");
    FAILS(gpumem_userbuf_release(pool, NULL, NULL), GPUMEM_UNKNOWN_ADDRESS, "release");

    OK(gpumem_userbuf_acquire(pool, 16, NULL, 0, &buffer));
    gpumem_tensor x = vector(buffer, "float32", 5);
    FAILS(gpumem_all_reduce(pool, NULL, &x), GPUMEM_INVALID, "acquired buffer");
    FAILS(gpumem_all_reduce(memory, NULL, &x), GPUMEM_INVALID, "this rank's block");
    FAILS(gpumem_all_reduce(memory, NULL, NULL), GPUMEM_INVALID, "x is NULL");
    struct {
        gpumem_tensor x;
        const char *words;
    } bad[] = {
        {vector(NULL, "float32", 1), "this rank's block"},
        {vector(at(!rank, 0), "float32", 1), "this rank's block"},
        {vector(at(rank, 4092), "float32", 2), "this rank's block"},
        {vector(at(rank, 0), NULL, 1), "dtype is NULL"},
        {{0, at(rank, 0), "float32", 1, {1}}, "struct_size"},
        {vector(at(rank, 0), "real", 1), "real"},
        {vector(at(rank, 0), "float32", -1), "negative"},
        {{sizeof x, at(rank, 0), "float32", 2, {INT64_MAX, INT64_MAX}}, "too large"},
        {{sizeof x, at(rank, 0), "float32", SIZE_MAX, {1}}, "dimensions"},
    };
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) FAILS(gpumem_all_reduce(memory, NULL, &bad[i].x), GPUMEM_INVALID, bad[i].words);

    gpumem_norm norm = norm_at(at(rank, 0));
    FAILS(gpumem_all_reduce_norm(memory, NULL, NULL), GPUMEM_INVALID, "norm is NULL");
    void *wild[] = {NULL, (void *)0x10000, (void *)~(uintptr_t)15};
    for (int i = 0; i < 3; i++) {
        of_norm[2].ptr = wild[i];
        FAILS(gpumem_all_reduce_norm(memory, NULL, &norm), GPUMEM_INVALID, "tensor weight");
    }
    use_plain_collectives(memory, at(rank, 0));
    OK(gpumem_group_close(group)); // with a buffer still acquired
}

static void norm_on_pool_memory(void) {
    SIZED(gpumem_group_info, info);
    gpumem_pool own;
    gpumem_graph_pool graphs;
    void *block, *piece;
    OK(gpumem_group_describe(group, &info));
    OK(gpumem_pool_create(info.device, NULL, &own));
    OK(gpumem_graph_pool_create(info.device, &graphs));
    OK(gpumem_alloc(own, 32, 0, NULL, &block));
    OK(gpumem_graph_alloc(graphs, own, 32, 0, NULL, &piece));
    gpumem_norm norm = norm_at(at(rank, 0));

    of_norm[3].ptr = (char *)block + 16;
    OK(gpumem_all_reduce_norm(memory, NULL, &norm));
    OK(gpumem_free(block));
    FAILS(gpumem_all_reduce_norm(memory, NULL, &norm), GPUMEM_UNKNOWN_ADDRESS, "tensor residual");

    OK(gpumem_free(piece));
    of_norm[3].ptr = piece; // as a replay's result may be
    OK(gpumem_all_reduce_norm(memory, NULL, &norm));
    of_norm[3].ptr = (char *)piece + 64 * MIB;
    FAILS(gpumem_all_reduce_norm(memory, NULL, &norm), GPUMEM_UNKNOWN_ADDRESS, "tensor residual");
    OK(gpumem_pool_sleep(own, 0));
    of_norm[3].ptr = piece;
    FAILS(gpumem_all_reduce_norm(memory, NULL, &norm), GPUMEM_ASLEEP, "tensor residual");
}

static void giving_up(void) {
    gpumem_group_barrier(group); // so that rank 0 has finished setting up
    if (rank == 1) OK(gpumem_group_fail(group, "no weights"));
    FAILS(gpumem_group_barrier(group), GPUMEM_GROUP_FAILED, "no weights");
    FAILS(gpumem_multicast_barrier(memory, NULL), GPUMEM_GROUP_FAILED, "rank 1");
    FAILS(gpumem_group_close(group), GPUMEM_GROUP_FAILED, "no weights");
    FAILS(gpumem_multicast_close(memory), GPUMEM_INVALID, "open multicast memory");
}

// Rank 1 returns from main at once, and rank 0 closes in an order of its own.
static void exit_closes(void) {
    if (rank == 1) return;
    usleep(100000);
    OK(gpumem_group_check(group));
    OK(gpumem_multicast_close(pool));
    OK(gpumem_multicast_close(memory));
    OK(gpumem_group_close(group));
}

static void exit_is_no_hang(void) {
    if (rank == 0) FAILS(gpumem_group_barrier(group), GPUMEM_GROUP_FAILED, "Close");
}

static void bad_exit_fails(void) {
    gpumem_group_barrier(group);
    if (rank == 1) exit(3);
    FAILS(gpumem_group_barrier(group), GPUMEM_GROUP_FAILED, "status 3");
}

int main(int count, char **arguments) {
    SIZED(gpumem_group_info, info);
    SIZED(gpumem_device_info, device);
    OK(gpumem_group_join(NULL, &group));
    OK(gpumem_group_describe(group, &info));
    OK(gpumem_device_describe(info.device, &device));
    rank = info.rank, on_host = device.ordinal < 0;
    CHECK(info.size == 2 && rank == atoi(getenv("RANK")) && info.local_rank == rank);
    gpumem_multicast_config block = {.struct_size = sizeof block, .size = 4096};
    gpumem_userbuf_config buffers = {.struct_size = sizeof buffers, .buffer_size = 256, .min_slots = 2};
    OK(gpumem_multicast_create(group, &block, &memory));
    OK(gpumem_userbuf_create(group, &buffers, &pool));
#define CASE(name) if (count == 2 && !strcmp(arguments[1], #name)) return name(), 0
    CASE(collectives);
    CASE(bad_input);
    CASE(norm_on_pool_memory);
    CASE(giving_up);
    CASE(exit_closes);
    CASE(exit_is_no_hang);
    CASE(bad_exit_fails);
    return 2;
}
