// A C program that uses every function of the library but those of ranks.c. Its argument names the case to run.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static gpumem_device device;
static int on_host; // where the CPU may touch GPU memory

static gpumem_pool new_pool(const char *name, size_t limit, int32_t kind) {
    gpumem_pool pool;
    gpumem_pool_config config = {.struct_size = sizeof config, .name = name, .limit = limit, .kind = kind};
    OK(gpumem_pool_create(device, &config, &pool));
    return pool;
}

static void *take(gpumem_pool pool, size_t size) {
    void *ptr;
    OK(gpumem_alloc(pool, size, 512, NULL, &ptr));
    return ptr;
}

static gpumem_pool_stats stats_of(gpumem_pool pool) {
    SIZED(gpumem_pool_stats, s);
    OK(gpumem_pool_get_stats(pool, &s));
    CHECK(s.in_use + s.graphs + s.pending + s.rounding + s.idle == s.reserved);
    return s;
}

static gpumem_device_stats device_stats(void) {
    SIZED(gpumem_device_stats, s);
    OK(gpumem_device_get_stats(device, &s));
    return s;
}

static void limits(void) {
    size_t limit = 32 * MIB;
    OK(gpumem_device_set_limit(device, limit));
    gpumem_pool small = new_pool("small", 8 * MIB, GPUMEM_KIND_GPU), other;
    OK(gpumem_pool_create(device, NULL, &other));
    void *ptr = &ptr;
    FAILS(gpumem_alloc(small, 16 * MIB, 0, NULL, &ptr), GPUMEM_OUT_OF_MEMORY, "\"small\"");
    CHECK(!ptr);
    OK(gpumem_pool_set_limit(small, 0));
    void *first = take(small, 24 * MIB - 1);
    FAILS(gpumem_alloc(other, 16 * MIB, 0, NULL, &ptr), GPUMEM_OUT_OF_MEMORY, "32.0 MiB");
    FAILS(gpumem_pool_close(small), GPUMEM_BUSY, "1 live block");
    gpumem_free_later(first, device, NULL);
    ptr = take(other, 16 * MIB); // from the other pool's idle memory

    gpumem_device_stats s = device_stats();
    CHECK(s.limit == limit && s.failures == 2 && s.reserved.peak <= (int64_t)limit);
    CHECK(s.blocks.current == 1 && s.blocks.added == 2 && s.blocks.removed == 1);
    CHECK(s.allocated.current == 16 * MIB && s.allocated.peak == 24 * MIB && s.requested.peak == 24 * MIB - 1);
    OK(gpumem_device_reset_stats(device, GPUMEM_RESET_PEAKS));
    CHECK(device_stats().allocated.peak == 16 * MIB && device_stats().failures == 2);
    OK(gpumem_device_reset_stats(device, GPUMEM_RESET_TOTALS));
    CHECK(device_stats().blocks.added == 0 && device_stats().failures == 0);

    OK(gpumem_free(ptr));
    OK(gpumem_pool_trim(other, 4 * MIB));
    CHECK(stats_of(other).reserved == 4 * MIB && stats_of(other).peak_reserved == 16 * MIB);
    OK(gpumem_device_trim(device));
    CHECK(device_stats().reserved.current == 0);
    OK(gpumem_device_allow_peer(device, device));
    FAILS(gpumem_device_allow_peer(device, 0), GPUMEM_INVALID, "device");
    OK(gpumem_pool_close(small));
    FAILS(gpumem_pool_close(small), GPUMEM_INVALID, "open pool");
}

static void sleep_and_graphs(void) {
    gpumem_pool pool = new_pool("model", 0, GPUMEM_KIND_GPU);
    char *weights = take(pool, 3 * MIB);
    if (on_host) strcpy(weights, "weights");
    gpumem_graph_pool graphs;
    void *first, *second;
    OK(gpumem_graph_pool_create(device, &graphs));
    OK(gpumem_graph_pool_begin(graphs));
    OK(gpumem_graph_alloc(graphs, pool, 1000, 512, NULL, &first));
    FAILS(gpumem_pool_sleep(pool, 0), GPUMEM_BUSY, "captured");
    FAILS(gpumem_device_trim(device), GPUMEM_BUSY, "captured");
    OK(gpumem_graph_pool_end(graphs));

    gpumem_block saved[2] = {{.struct_size = sizeof *saved}};
    SIZED(gpumem_block, found);
    size_t count;
    OK(gpumem_list_blocks(device, 0, NULL, 0, &count));
    CHECK(count == 2);
    OK(gpumem_list_blocks(device, graphs, saved, 2, &count));
    CHECK(count == 1 && saved[0].ptr == first && saved[0].requested == 1000 && saved[0].size == 1024);
    gpumem_free_later(first, 0, NULL);
    OK(gpumem_graph_alloc(graphs, pool, 5000, 512, NULL, &second));
    CHECK(second == first);
    OK(gpumem_graph_pool_restore(graphs, saved, count));
    OK(gpumem_find_block((char *)first + 999, &found));
    CHECK(!memcmp(&found, saved, sizeof found) && found.pool == pool && found.graph_pool == graphs);

    OK(gpumem_pool_sleep(pool, GPUMEM_SLEEP_KEEP_COPY));
    CHECK(stats_of(pool).asleep && stats_of(pool).reserved == 0);
    FAILS(gpumem_alloc(pool, 1, 0, NULL, &second), GPUMEM_ASLEEP, "asleep");
    OK(gpumem_pool_wake(pool));
    CHECK(!on_host || !strcmp(weights, "weights"));
    CHECK(stats_of(pool).graphs >= 5000);
    OK(gpumem_pool_sleep(pool, GPUMEM_SLEEP_DISCARD));
    OK(gpumem_graph_pool_close(graphs));
    OK(gpumem_free(first));
    OK(gpumem_free(weights));
    OK(gpumem_pool_close(pool));
}

static void peak_of_a_wake(void) {
    gpumem_pool pool = new_pool(NULL, 0, GPUMEM_KIND_GPU);
    take(pool, 8 * MIB);
    OK(gpumem_pool_sleep(pool, 0));
    OK(gpumem_device_reset_stats(device, GPUMEM_RESET_PEAKS | GPUMEM_RESET_TOTALS));
    for (int i = 0; i < 2; i++) OK(gpumem_pool_wake(pool)), OK(gpumem_pool_sleep(pool, 0));
    gpumem_counter reserved = device_stats().reserved;
    CHECK(reserved.current == 0 && reserved.peak == 8 * MIB && reserved.added == 16 * MIB);
}

static void bad_input(void) {
    gpumem_pool pool = new_pool(NULL, 0, GPUMEM_KIND_GPU), none;
    gpumem_graph_pool graphs;
    OK(gpumem_graph_pool_create(device, &graphs));
    char *live = take(pool, 100);
    void *ptr = take(pool, 100), *wild = (void *)0x1230;
    size_t size;
    OK(gpumem_free(ptr));
    OK(gpumem_free(NULL));
    FAILS(gpumem_free(ptr), GPUMEM_UNKNOWN_ADDRESS, "freed");
    FAILS(gpumem_free(&size), GPUMEM_UNKNOWN_ADDRESS, "not memory from gpumem");
    FAILS(gpumem_free((void *)1), GPUMEM_UNKNOWN_ADDRESS, "0x1");
    FAILS(gpumem_free(live + 1), GPUMEM_INVALID, "into the block");
    FAILS(gpumem_record_stream(wild, NULL), GPUMEM_UNKNOWN_ADDRESS, "0x1230");
    FAILS(gpumem_record_stream(live, wild), GPUMEM_INVALID, "0x1230");
    FAILS(gpumem_alloc(pool, 1, 0, wild, &ptr), GPUMEM_INVALID, "0x1230");
    FAILS(gpumem_alloc(pool, SIZE_MAX, 0, NULL, &ptr), GPUMEM_INVALID, "size");
    FAILS(gpumem_alloc(pool, 1, SIZE_MAX, NULL, &ptr), GPUMEM_INVALID, "alignment");
    FAILS(gpumem_alloc(device, 1, 0, NULL, &ptr), GPUMEM_INVALID, "open pool");
    FAILS(gpumem_graph_alloc(graphs, 0, 1, 0, NULL, &ptr), GPUMEM_INVALID, "open pool");
    FAILS(gpumem_graph_alloc(graphs, new_pool(NULL, 0, GPUMEM_KIND_PINNED), 1, 0, NULL, &ptr), GPUMEM_UNSUPPORTED, "GPU pool");
    FAILS(gpumem_graph_pool_end(graphs), GPUMEM_INVALID, "none has begun");
    FAILS(gpumem_graph_pool_restore(graphs, &(gpumem_block){.struct_size = sizeof(gpumem_block), .ptr = wild}, 1), GPUMEM_INVALID, "never had");
    FAILS(gpumem_graph_pool_restore(graphs, &(gpumem_block){.ptr = wild}, 1), GPUMEM_INVALID, "struct_size");
    FAILS(gpumem_list_blocks(device, 0, &(gpumem_block){0}, 1, &size), GPUMEM_INVALID, "struct_size");
    FAILS(gpumem_stream_adopt(device, wild, 0), GPUMEM_INVALID, "0x1230");
    FAILS(gpumem_stream_adopt(device, NULL, 8), GPUMEM_INVALID, "flags");
    OK(gpumem_stream_link(device, NULL, wild));
    OK(gpumem_stream_forget(device, wild));
    FAILS(gpumem_pool_sleep(pool, 4), GPUMEM_INVALID, "flags");
    FAILS(gpumem_device_open("tpu", &none), GPUMEM_ERROR, "cuda:N");
    FAILS(gpumem_device_serve_page(device, "", NULL), GPUMEM_INVALID, "empty");
    FAILS(gpumem_model_open("absent.safetensors", NULL, &none), GPUMEM_NOT_FOUND, "absent");
    size_t wrong[] = {0, sizeof(size_t), 12, 1 << 20, SIZE_MAX};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
        FAILS(gpumem_pool_create(device, &(gpumem_pool_config){.struct_size = wrong[i]}, &none), GPUMEM_INVALID, "struct_size");
    FAILS(gpumem_pool_create(device, &(gpumem_pool_config){.struct_size = sizeof(gpumem_pool_config), .kind = 9}, &none), GPUMEM_INVALID, "kind");

#define REFUSES_NULL(call) FAILS(call, GPUMEM_INVALID, "NULL")
    REFUSES_NULL(gpumem_device_open(NULL, NULL));
    REFUSES_NULL(gpumem_device_describe(device, NULL));
    REFUSES_NULL(gpumem_device_get_stats(device, NULL));
    REFUSES_NULL(gpumem_pool_create(device, NULL, NULL));
    REFUSES_NULL(gpumem_pool_get_stats(pool, NULL));
    REFUSES_NULL(gpumem_alloc(pool, 1, 0, NULL, NULL));
    REFUSES_NULL(gpumem_find_block(live, NULL));
    REFUSES_NULL(gpumem_list_blocks(device, 0, NULL, 1, &size));
    REFUSES_NULL(gpumem_list_blocks(device, 0, NULL, 0, NULL));
    REFUSES_NULL(gpumem_graph_pool_create(device, NULL));
    REFUSES_NULL(gpumem_graph_alloc(graphs, pool, 1, 0, NULL, NULL));
    REFUSES_NULL(gpumem_graph_pool_restore(graphs, NULL, 1));
    REFUSES_NULL(gpumem_model_open(NULL, NULL, &none));
    CHECK(device_stats().blocks.current == 1);

    for (int i = 0; i < 1000; i++) gpumem_free_later(wild, 77, wild);
}

// Programs built with an older or a newer header pass a shorter or a longer struct.
static void struct_sizes(void) {
    struct {
        gpumem_device_info info;
        int later;
    } s;
    memset(&s, 7, sizeof s);
    s.info.struct_size = offsetof(gpumem_device_info, available);
    OK(gpumem_device_describe(device, &s.info));
    CHECK(s.info.memory != 0x0707070707070707 && s.info.available == 0x0707070707070707);
    s.info.struct_size = sizeof s;
    OK(gpumem_device_describe(device, &s.info));
    CHECK(s.info.available <= s.info.memory && s.later == 0x07070707 && s.info.struct_size == sizeof s);
    gpumem_device again;
    OK(gpumem_device_open(s.info.name, &again));
    CHECK(again == device);

    gpumem_pool pool;
    struct {
        gpumem_pool_config config;
        size_t later;
    } newer = {{.struct_size = sizeof newer, .limit = 64 * MIB}, 1};
    FAILS(gpumem_pool_create(device, &newer.config, &pool), GPUMEM_UNSUPPORTED, "newer than this library");
    newer.later = 0;
    OK(gpumem_pool_create(device, &newer.config, &pool));
    CHECK(stats_of(pool).limit == 64 * MIB);
    newer.config.struct_size = offsetof(gpumem_pool_config, limit);
    OK(gpumem_pool_create(device, &newer.config, &pool));
    CHECK(stats_of(pool).limit == 0);

    gpumem_graph_pool graphs;
    void *ptrs[2];
    size_t count;
    struct {
        gpumem_block block;
        size_t later;
    } blocks[2] = {{{.struct_size = sizeof *blocks}, 7}, {{0}, 7}};
    OK(gpumem_graph_pool_create(device, &graphs));
    for (int i = 0; i < 2; i++) OK(gpumem_graph_alloc(graphs, pool, 100, 0, NULL, &ptrs[i]));
    OK(gpumem_list_blocks(device, graphs, &blocks->block, 2, &count));
    CHECK(count == 2 && blocks[1].block.ptr == ptrs[1] && blocks[1].block.struct_size == sizeof *blocks);
    OK(gpumem_free(ptrs[1]));
    OK(gpumem_graph_pool_restore(graphs, &blocks->block, 2));
    OK(gpumem_free(ptrs[1]));
}

static pthread_key_t thread_end; // it is newer than the library's, and so ends later

static void read_last_error(void *unused) {
    (void)unused;
    CHECK(!*gpumem_last_error());
}

static void *churn(void *argument) {
    CHECK(!pthread_setspecific(thread_end, argument));
    gpumem_pool pool = *(gpumem_pool *)argument;
    CHECK(!*gpumem_last_error());
    char *held[400], mine[40];
    for (int round = 0; round < 10; round++) {
        for (int i = 0; i < 400; i++) held[i] = take(pool, 8 + i * 37), *(char ***)held[i] = &held[i];
        CHECK(gpumem_free(mine) != GPUMEM_OK);
        snprintf(mine, sizeof mine, "%p", (void *)mine);
        for (int i = 0; i < 400; i++) { // more in a row than the library queues
            CHECK(*(char ***)held[i] == &held[i]);
            gpumem_free_later(held[i], device, NULL);
        }
        CHECK(strstr(gpumem_last_error(), mine) != NULL);
    }
    return NULL;
}

static void threads(void) {
    gpumem_pool pool = new_pool(NULL, 0, GPUMEM_KIND_PINNED);
    pthread_t all[4];
    CHECK(!pthread_key_create(&thread_end, read_last_error));
    for (int i = 0; i < 4; i++) CHECK(!pthread_create(&all[i], NULL, churn, &pool));
    for (int i = 0; i < 4; i++) pthread_join(all[i], NULL);
    CHECK(stats_of(pool).in_use == 0);
    OK(gpumem_pool_close(pool));
}

static void *close_pool(void *pool) {
    OK(gpumem_pool_close(*(gpumem_pool *)pool));
    return NULL;
}

// Python closes a load's pool in the background, while the program goes on to use that memory.
static void closing_makes_room(void) {
    OK(gpumem_device_set_limit(device, 64 * MIB));
    gpumem_pool pool = new_pool(NULL, 0, GPUMEM_KIND_GPU);
    for (int round = 0; round < 40; round++) {
        gpumem_pool old = new_pool(NULL, 0, GPUMEM_KIND_GPU);
        OK(gpumem_free(take(old, 60 * MIB)));
        pthread_t closer;
        CHECK(!pthread_create(&closer, NULL, close_pool, &old));
        usleep(round % 20 * 20);
        OK(gpumem_free(take(pool, 60 * MIB)));
        pthread_join(closer, NULL);
    }
}

static _Atomic gpumem_status outcome; // of another thread's call, or -1 until it returns

static void *sleep_pool(void *pool) {
    outcome = gpumem_pool_sleep(*(gpumem_pool *)pool, 0);
    return NULL;
}

static void capture_meets_sleep(void) {
    gpumem_pool pool = new_pool(NULL, 0, GPUMEM_KIND_GPU);
    gpumem_graph_pool graphs;
    OK(gpumem_graph_pool_create(device, &graphs));
    take(pool, MIB);
    for (int round = 0; round < 400; round++) {
        pthread_t sleeper;
        outcome = -1;
        CHECK(!pthread_create(&sleeper, NULL, sleep_pool, &pool));
        usleep(round % 50 * 4);
        OK(gpumem_graph_pool_begin(graphs));
        for (int i = 0; i < 100000 && outcome < 0; i++) usleep(100);
        CHECK(outcome == GPUMEM_OK || outcome == GPUMEM_BUSY);
        OK(gpumem_pool_wake(pool));
        OK(gpumem_graph_pool_end(graphs));
        pthread_join(sleeper, NULL);
    }
}

static gpumem_pool late_pool;
static void *late_block;

static void use_while_unavailable(const char *why) {
    void *ptr = &ptr;
    FAILS(gpumem_alloc(late_pool, 1, 0, NULL, &ptr), GPUMEM_UNAVAILABLE, why);
    FAILS(gpumem_device_trim(device), GPUMEM_UNAVAILABLE, why);
    CHECK(!ptr);
    OK(gpumem_free(late_block));
    for (int i = 0; i < 1000; i++) gpumem_free_later(late_block, device, NULL);
}

static void use_during_exit(void) {
    if (late_pool) use_while_unavailable("exiting"), puts("survived the exit");
}

static void fork_and_exit(void) {
    late_pool = new_pool(NULL, 0, GPUMEM_KIND_GPU);
    late_block = take(late_pool, 1000);
    int status;
    pid_t child = fork();
    if (child == 0) {
        use_while_unavailable("fork");
        late_pool = 0;
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    gpumem_free_later(take(late_pool, 7777), device, NULL); // Only the exit completes it.
}

static volatile sig_atomic_t interrupted;
static void note_interrupt(int number) { interrupted = number; }

static void interrupt(void) {
    CHECK(!sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt, .sa_flags = SA_ONSTACK}, NULL));
    OK(gpumem_device_trim(device));
    kill(getpid(), SIGINT);
    for (int i = 0; i < 5000 && !interrupted; i++) usleep(1000);
    CHECK(interrupted == SIGINT);
}

// The test's model has an empty tensor "a", and "b\0c" of bfloat16 [2, 3] with the bytes "twelve bytes".
static void load(void) {
    gpumem_model model;
    OK(gpumem_model_open("model.safetensors", NULL, &model));
    SIZED(gpumem_model_info, info);
    SIZED(gpumem_tensor_info, t);
    OK(gpumem_model_describe(model, &info));
    CHECK(info.tensors == 2 && !strcmp(info.metadata, "{\"format\":\"pt\"}") && !*info.notes);
    OK(gpumem_model_tensor(model, 1, &t));
    CHECK(t.name_length == 3 && !memcmp(t.name, "b\0c", 4) && !strcmp(t.dtype, "bfloat16"));
    CHECK(t.ndim == 2 && t.shape[0] == 2 && t.shape[1] == 3 && t.size == 12);
    FAILS(gpumem_model_tensor(model, 2, &t), GPUMEM_INVALID, "number 2");

    gpumem_pool pool = new_pool(NULL, 0, GPUMEM_KIND_PINNED), tiny = new_pool(NULL, 1, GPUMEM_KIND_GPU);
    size_t both[] = {1, 0}, twice[] = {1, 1};
    void *ptrs[2];
    FAILS(gpumem_model_load(model, tiny, both, 2, ptrs), GPUMEM_OUT_OF_MEMORY, "limit");
    FAILS(gpumem_model_load(model, pool, twice, 2, ptrs), GPUMEM_INVALID, "twice");
    FAILS(gpumem_model_load(model, pool, both, 2, NULL), GPUMEM_INVALID, "NULL");
    OK(gpumem_model_load(model, pool, NULL, 0, NULL));
    CHECK(stats_of(pool).in_use == 0);
    OK(gpumem_model_load(model, pool, both, 2, ptrs));
    CHECK(!memcmp(ptrs[0], "twelve bytes", 12) && !ptrs[1]);
    OK(gpumem_free(ptrs[0]));
    FAILS(gpumem_model_load(model, pool, NULL, 3, (void *[3]){0}), GPUMEM_INVALID, "the model has 2");
    OK(gpumem_model_load(model, pool, NULL, 2, ptrs));
    CHECK(!ptrs[0] && !memcmp(ptrs[1], "twelve bytes", 12));
    OK(gpumem_free(ptrs[1]));
    OK(gpumem_pool_close(pool));

    char own[14] = "..............";
    OK(gpumem_model_load_into(model, device, NULL, both, 2, (void *[]){own + 2, NULL}));
    CHECK(!memcmp(own, "..twelve bytes", 14));
    FAILS(gpumem_model_load_into(model, device, NULL, both, 1, (void *[]){NULL}), GPUMEM_INVALID, "tensor");
    FAILS(gpumem_model_load_into(model, device, NULL, both, 1, (void *[]){(void *)0x1230}), GPUMEM_INVALID, "0x1230");
    gpumem_pool gpu = new_pool(NULL, 0, GPUMEM_KIND_GPU);
    char *block = take(gpu, 20);
    FAILS(gpumem_model_load_into(model, device, NULL, both, 1, (void *[]){block + 10}), GPUMEM_UNKNOWN_ADDRESS, "10 bytes");
    OK(gpumem_model_load_into(model, device, NULL, both, 1, (void *[]){block + 8}));
    OK(gpumem_pool_sleep(gpu, 0));
    FAILS(gpumem_model_load_into(model, device, NULL, both, 1, (void *[]){block}), GPUMEM_ASLEEP, "asleep");
    OK(gpumem_pool_wake(gpu));
    OK(gpumem_model_cancel(model));
    FAILS(gpumem_model_load(model, gpu, both, 2, ptrs), GPUMEM_ERROR, "canceled");
    FAILS(gpumem_model_load_into(model, device, NULL, both, 1, (void *[]){block}), GPUMEM_ERROR, "canceled");
    OK(gpumem_free(block));
    OK(gpumem_model_close(model));
    FAILS(gpumem_model_describe(model, &info), GPUMEM_INVALID, "open model");

    SIZED(gpumem_model_config, config);
    const char *url = getenv("MODEL_URL");
    FAILS(gpumem_model_open(url, NULL, &model), GPUMEM_ERROR, "401");
    config.direct_io = 3;
    FAILS(gpumem_model_open(url, &config, &model), GPUMEM_INVALID, "direct_io is 3");
    config.direct_io = GPUMEM_DIRECT_IO_AUTO;
    config.headers = "no colon";
    FAILS(gpumem_model_open(url, &config, &model), GPUMEM_INVALID, "line 1");
    config.headers = "X-Team: blue";
    config.token = "hush";
    OK(gpumem_model_open(url, &config, &model));
    OK(gpumem_model_describe(model, &info));
    CHECK(!strcmp(info.reads, "[]") && strstr(url, info.name) == url && !strchr(info.name, '?'));
    OK(gpumem_model_load_into(model, device, NULL, both, 1, (void *[]){own}));
    OK(gpumem_model_describe(model, &info));
    CHECK(!memcmp(own, "twelve bytes", 12) && strstr(info.reads, "\"method\":\"ranges\""));
    OK(gpumem_model_close(model));
}

static gpumem_status load_twelve_bytes(gpumem_model model, void *ptr) {
    return gpumem_model_load_into(model, device, NULL, (size_t[]){1}, 1, &ptr);
}

static void load_into_freed_memory(void) {
    gpumem_model model;
    OK(gpumem_model_open("model.safetensors", NULL, &model));
    for (int32_t kind = GPUMEM_KIND_GPU; kind <= GPUMEM_KIND_MANAGED; kind++) {
        gpumem_pool pool = new_pool(NULL, 0, kind);
        char *first = take(pool, 512), *second = take(pool, 512), *large = take(pool, 8 * MIB);
        OK(load_twelve_bytes(model, second + 500));
        OK(gpumem_free(first));
        FAILS(load_twelve_bytes(model, first), GPUMEM_UNKNOWN_ADDRESS, "freed");
        FAILS(load_twelve_bytes(model, second - 4), GPUMEM_UNKNOWN_ADDRESS, "freed");
        gpumem_free_later(second, 0, NULL);
        FAILS(load_twelve_bytes(model, second + 500), GPUMEM_UNKNOWN_ADDRESS, "freed");
        if (kind != GPUMEM_KIND_GPU) continue;

        // These keep their addresses, with no memory behind them.
        take(pool, 8 * MIB);
        OK(gpumem_free(large));
        OK(gpumem_pool_trim(pool, 0));
        FAILS(load_twelve_bytes(model, large), GPUMEM_UNKNOWN_ADDRESS, "freed");
        gpumem_graph_pool graphs;
        void *piece;
        OK(gpumem_graph_pool_create(device, &graphs));
        OK(gpumem_graph_alloc(graphs, pool, 512, 0, NULL, &piece));
        OK(load_twelve_bytes(model, piece));
        OK(gpumem_free(piece));
        FAILS(load_twelve_bytes(model, piece), GPUMEM_UNKNOWN_ADDRESS, "freed");
        OK(gpumem_pool_sleep(pool, 0));
        FAILS(load_twelve_bytes(model, large), GPUMEM_UNKNOWN_ADDRESS, "freed");
    }
}

static gpumem_model long_model;
static void *long_tensor;

static void *load_long_model(void *pool) {
    outcome = gpumem_model_load(long_model, *(gpumem_pool *)pool, NULL, 1, &long_tensor);
    return NULL;
}

static void close_during_load(void) {
    const char *header = "{\"a\":{\"dtype\":\"U8\",\"shape\":[134217728],\"data_offsets\":[0,134217728]}}";
    uint64_t length = strlen(header);
    FILE *file = fopen("long.safetensors", "w");
    CHECK(file && fwrite(&length, sizeof length, 1, file) && fputs(header, file) >= 0 && !fclose(file));
    CHECK(!truncate("long.safetensors", sizeof length + length + 128 * MIB));
    OK(gpumem_model_open("long.safetensors", NULL, &long_model));

    gpumem_pool pool = new_pool(NULL, 0, GPUMEM_KIND_GPU);
    pthread_t loader;
    outcome = -1;
    CHECK(!pthread_create(&loader, NULL, load_long_model, &pool));
    while (outcome < 0 && !stats_of(pool).in_use) usleep(100);
    while (outcome < 0) CHECK(gpumem_pool_close(pool) == GPUMEM_BUSY), usleep(1000);
    pthread_join(loader, NULL);
    OK(outcome);
    OK(gpumem_free(long_tensor));
    OK(gpumem_model_cancel(long_model));
    FAILS(gpumem_model_load(long_model, pool, NULL, 1, &long_tensor), GPUMEM_ERROR, "canceled");
    OK(gpumem_pool_close(pool));
}

// It prints the page's URL, and ends when its input does.
static void page(void) {
    const char *url;
    OK(gpumem_device_serve_page(device, "127.0.0.1:0", &url));
    take(new_pool("<kv>", 0, GPUMEM_KIND_GPU), 6 * MIB);
    puts(url), fflush(stdout);
    CHECK(getchar() == EOF);
}

static void *preempt(void *thread) {
    for (int i = 0; i < 2000; i++) pthread_kill(*(pthread_t *)thread, SIGURG), usleep(20);
    interrupted = 1;
    return NULL;
}

static char host_stack[1 << 16];

// Python's faulthandler does this as the interpreter ends. Go's collector sends the signal.
static void lost_signal_stack(void) {
    stack_t now;
    CHECK(!sigaltstack(NULL, &now) && now.ss_size >= sizeof host_stack);
    if (now.ss_sp == host_stack) CHECK(!sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL));
    pthread_t self = pthread_self(), other;
    CHECK(!pthread_create(&other, NULL, preempt, &self));
    while (!interrupted) device_stats();
    pthread_join(other, NULL);
}

static void await_sleep(gpumem_pool pool) {
    SIZED(gpumem_pool_stats, stats);
    while (OK(gpumem_pool_get_stats(pool, &stats)), !stats.asleep) usleep(1000);
}

// The budget's other member always wants all of it.
static void turns(void) {
    const char *socket = getenv("BUDGET_SOCKET");
    gpumem_pool pool;
    gpumem_turn turn, inner;
    void *block, *scratch;
    OK(gpumem_pool_create(device, NULL, &pool));
    FAILS(gpumem_turn_request(device, 0, &turn), GPUMEM_INVALID, "joined no budget");
    OK(gpumem_alloc(pool, MIB, 0, NULL, &block));
    FAILS(gpumem_device_join_budget(device, socket, NULL), GPUMEM_BUSY, "before the first allocation");
    OK(gpumem_free(block));
    OK(gpumem_device_trim(device));
    FAILS(gpumem_device_join_budget(device, NULL, NULL), GPUMEM_INVALID, "socket is NULL");
    FAILS(gpumem_device_join_budget(device, "nobody", NULL), GPUMEM_NOT_FOUND, "nothing is listening");
    SIZED(gpumem_member_config, config);
    config.name = "client";
    OK(gpumem_device_join_budget(device, socket, &config));
    FAILS(gpumem_device_join_budget(device, socket, NULL), GPUMEM_BUSY, "already");

    OK(gpumem_turn_request(device, 0, &turn));
    OK(gpumem_turn_wait(turn, 0));
    OK(gpumem_alloc(pool, 8 * MIB, 0, NULL, &block));
    OK(gpumem_alloc(pool, 8 * MIB, 0, NULL, &scratch));
    FAILS(gpumem_alloc(pool, 20 * MIB, 0, NULL, &(void *){0}), GPUMEM_OUT_OF_MEMORY, "\"client\" holds");
    if (on_host) memset(block, 7, 8 * MIB);
    OK(gpumem_pool_set_unchanged(pool, 1));
    gpumem_free_later(scratch, device, NULL);
    OK(gpumem_turn_request(device, turn, &inner));
    OK(gpumem_turn_wait(inner, 0));
    OK(gpumem_turn_end(inner));
    OK(gpumem_turn_end(turn));
    FAILS(gpumem_turn_end(turn), GPUMEM_INVALID, "open turn");
    await_sleep(pool);

    OK(gpumem_turn_request(device, 0, &turn));
    OK(gpumem_turn_wait(turn, 0));
    SIZED(gpumem_pool_stats, stats);
    OK(gpumem_pool_get_stats(pool, &stats));
    CHECK(stats.unchanged && !stats.asleep && stats.reserved == 8 * MIB);
    CHECK(!on_host || ((char *)block)[8 * MIB - 1] == 7);
    OK(gpumem_turn_end(turn));

    while (stats_of(pool).reserved) usleep(1000);
    OK(gpumem_device_reset_stats(device, GPUMEM_RESET_PEAKS));
    OK(gpumem_turn_request(device, 0, &turn));
    OK(gpumem_turn_wait(turn, 0));
    OK(gpumem_turn_end(turn));
    while (stats_of(pool).reserved) usleep(1000);
    CHECK(device_stats().reserved.peak == 8 * MIB);

    OK(gpumem_turn_request(device, 0, &turn));
    OK(gpumem_turn_wait(turn, 0));
    OK(gpumem_turn_end(turn)); // It exits while it falls asleep.
}

int main(int count, char **arguments) {
    atexit(use_during_exit); // before the library's own, and so run after it
    CHECK(gpumem_abi_version() == GPUMEM_ABI_MAJOR * 1000 + GPUMEM_ABI_MINOR);
    if (count == 2 && !strcmp(arguments[1], "lost_signal_stack"))
        CHECK(!sigaltstack(&(stack_t){.ss_sp = host_stack, .ss_size = sizeof host_stack}, NULL));
    if (getenv("LATE_TRACE")) setenv("GPUMEM_TRACE", getenv("LATE_TRACE"), 1);
    SIZED(gpumem_device_info, info);
    OK(gpumem_device_open(NULL, &device));
    OK(gpumem_device_describe(device, &info));
    on_host = info.ordinal < 0;
#define CASE(name) if (count == 2 && !strcmp(arguments[1], #name)) return name(), 0
    CASE(limits);
    CASE(sleep_and_graphs);
    CASE(peak_of_a_wake);
    CASE(bad_input);
    CASE(struct_sizes);
    CASE(threads);
    CASE(closing_makes_room);
    CASE(capture_meets_sleep);
    CASE(fork_and_exit);
    CASE(interrupt);
    CASE(lost_signal_stack);
    CASE(load);
    CASE(load_into_freed_memory);
    CASE(close_during_load);
    CASE(page);
    CASE(turns);
    return 2;
}
