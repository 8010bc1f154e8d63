// A stand-in for libnccl. It declares the ABI by itself, so that it can disagree with the binding. One lock guards
// all state. What NCCL does on a background thread happens here some polls later, so a caller that does not poll fails.
#pragma once
#define _GNU_SOURCE
#include "config.h"
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define MAX_RANKS 8

enum { OK = 0, CUDA_ERROR = 1, SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6, IN_PROGRESS = 7 };
typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, SEND, RECV } Kind;

typedef struct Op {
    struct Op *next;
    Kind kind;
    const char *src;
    char *dst;
    size_t count;
    int type, reduction, peer;
    uint32_t launch; // the number of its group's kernel
    bool captured;
} Op;

// A group in a graph. It begins as the stand-in driver's Guest does.
typedef struct Captured {
    uint32_t (*launch)(struct Captured *);
    bool (*run)(struct Captured *, uint32_t);
    _Atomic int graphs;
    struct Captured *next;
    struct Comm *comm;
    Op *ops;
} Captured;

typedef struct Range {
    struct Range *next;
    uintptr_t addr;
    size_t size;
    bool window;
} Range;

// The words by which a stream and the engine stand in for a kernel. Each is the number of a launch.
typedef struct { uint32_t started, done, retired; } Flags;

typedef struct Comm {
    struct Comm *next;
    struct World *world;
    int rank, state, polls, windows;
    _Atomic bool dead;
    bool freed, finalized, blocking;
    struct Comm **unjoined; // the thread-local variable that holds its last job
    size_t window_offset, window_region; // of its newest window
    void *context, *stream;
    bool (*job)(struct Comm *); // what is in progress; false while it must wait
    uintptr_t *window_out;
    Op *ops; // not yet done, oldest first
    Op *capturing; // of the group that is being captured
    Captured *captured, *_Atomic replaying;
    _Atomic uint32_t launches;
    uint32_t admitted; // the last launch that the engine has seen start
    Flags *flags;
    Range *registered;
} Comm;

typedef struct World { int size; Comm *ranks[MAX_RANKS]; } World;

extern Comm *comms; // never freed, so that a use after the end is caught
extern Range *allocations;
extern __thread int group_depth;

// What lies under an address. open_to has a bit for each GPU that can reach a mapped page.
typedef struct { bool mapped, exportable, pooled; unsigned open_to; uintptr_t end; } Facts;

extern struct Cuda {
    void (*facts)(uintptr_t, Facts *);
    int (*bus)(void *context);
    bool (*capturing)(void *stream);
    int (*capture)(void *stream, Captured *);
    int (*get_context)(void **);
    int (*set_context)(void *);
    int (*mem_info)(size_t *, size_t *);
    int (*alloc)(uintptr_t *, size_t);
    int (*free)(uintptr_t);
    int (*host_alloc)(void *, size_t, unsigned);
    int (*host_free)(void *);
    int (*mem_ops)(void *, unsigned, const void *, unsigned);
} cuda;
void *current_context(void);

int lock(void);
void unlock(int *held);
#define LOCKED __attribute__((cleanup(unlock))) int held = lock()

// A violation fails the test, whatever the caller does with the result.
int violation(const char *function, const char *rule);
#define REQUIRE(condition) do { if (!(condition)) return violation(__func__, #condition); } while (0)

bool fails_now(void);
#define MAY_FAIL do { if (fails_now()) return SYSTEM_ERROR; } while (0)
#define ENTER_COMM(c) LOCKED; REQUIRE((c) && !(c)->dead && (c)->context == current_context())
#define ENTER_IDLE(c) ENTER_COMM(c); REQUIRE(!(c)->job && !(c)->finalized && joins_on_its_thread(c)); if ((c)->state) return (c)->state

int start_job(Comm *c, bool (*job)(Comm *));
bool joins_on_its_thread(Comm *c);
void start_engine(void);
bool capture_group(Comm *c);
void admit_launch(Comm *c);
bool in_a_graph(const Comm *c, uintptr_t addr, size_t size);
#define HAS_GRAPHS(c) in_a_graph(c, 0, SIZE_MAX)
bool safe_to_capture(const void *buffer);
size_t width_of(int type);
void reduce(char *dst, Op **ops, int ranks, size_t first);
