// What the library's C and Go halves share.
#pragma once
#include "gpumem.h"

// Go cannot write const, so its exports name these.
typedef const char const_char;
typedef const size_t const_size;
typedef const gpumem_block const_block;
typedef const gpumem_pool_config const_pool_config;
typedef const gpumem_model_config const_model_config;
typedef const gpumem_group_config const_group_config;
typedef const gpumem_multicast_config const_multicast_config;
typedef const gpumem_userbuf_config const_userbuf_config;
typedef const gpumem_tensor const_tensor;
typedef const gpumem_norm const_norm;

// The frees that C has queued for Go. Entering Go costs more than a free, so they ride along with the next call.
enum { QUEUE_LENGTH = 256 };
typedef struct {
    uint64_t added;     // written by C, under its lock, after the entry
    uint64_t completed; // written by Go, under its lock, after the free
    struct {
        uintptr_t ptr, current;
        gpumem_device device;
    } entries[QUEUE_LENGTH];
} free_queue;

#pragma GCC visibility push(hidden)
free_queue *queued_frees(void);
// Takes over text, which is from malloc.
void set_last_error(char *text);
// Has exit leave the groups, complete the queued frees and turn later calls away. Call it once the driver has set up its own end,
// which then follows.
void watch_exit(void);
#pragma GCC visibility pop
