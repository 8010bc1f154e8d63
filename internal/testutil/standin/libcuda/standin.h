// A stand-in for libcuda that computes nothing and checks how it is called. It declares the ABI by itself, so that
// it can disagree with the generated binding. One lock guards all state.
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define MAX_GPUS 8
#define GPU_MEMORY (16ull << 30)
#define GRANULARITY (2ull << 20)
#define ALIAS (1ull << 50) // flipped in the device address of registered memory, under alias_registered
#define MAX_PITCH (1 << 20)
#define MAX_BRANCHES 64 // streams in one capture

enum {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, STUB_LIBRARY = 34, NO_DEVICE = 100,
    INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600, ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901,
    CAPTURE_MERGE = 902, CAPTURE_UNMATCHED = 903, CAPTURE_UNJOINED = 904, CAPTURE_ISOLATION = 905, CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
};

// Settings, which the Go side reads and writes by name.
#define SETTINGS(X) \
    X(version) X(gpus) X(init_result) X(no_vmm) X(no_pools) X(no_managed) X(register_result) X(alias_registered) \
    X(fault) X(ampere_gpus) X(largest_registration) X(switch_state) X(fabric_state) X(no_ipc) X(no_rdma) \
    X(switch_slots) X(hidden_peers) X(one_bus)
#define DECLARE(name) extern long name;
SETTINGS(DECLARE)

typedef struct { int type, id; } Location;
typedef struct { int gpu, retained, fault; } Context;

typedef enum {
    DEAD, GPU_BLOCK, MANAGED_BLOCK, HOST_BLOCK, REGISTRATION, POOL_BLOCK, MAPPING, RESERVATION, PAGE, POOL, STREAM,
    EVENT, GRAPH, MODULE, OPENED, BINDING, KIND_COUNT,
} Kind;

typedef struct Queue Queue;
// A point in a queue. The zero mark has been passed.
typedef struct { Queue *queue; uint64_t count; } Mark;

typedef struct Capture Capture;
// A point in a capture: how many operations of each branch come before it.
typedef struct { uint32_t ops[MAX_BRANCHES]; } Frontier;

// Anything that a caller must give back. A handle is an Object's address, and the newest dead one is reused first.
typedef struct Object {
    struct Object *next;
    Kind kind;
    int gpu;
    uintptr_t addr;
    size_t size; // of a pool: its peak
    union {
        struct { int fd; unsigned handle_types; bool rdma; } page;
        struct { bool granted, read_only, rdma; unsigned peers, handle_types; struct Team *team; } mapping;
        struct { struct Object *pool; bool freed; Mark freed_at; } block;
        struct { Queue *queue; } stream;
        struct { char *text; } module;
        struct { struct Op *ops; bool executable; Mark last_launch; } graph;
        struct { bool sync_memops; } direct;
        struct {
            bool timing, captured;
            Mark mark;
            double ms;
            Capture *capture; // of a captured event, until the capture ends
            Frontier follows;
        } event;
    };
} Object;

extern Object *objects;
#define EACH(o, of_kind) for (Object *o = objects; o; o = o->next) if (o->kind == (of_kind))
Object *create(Kind kind, int gpu, uintptr_t addr, size_t size);
void destroy(Object *o);
Object *by_handle(Kind kind, const void *handle);
Object *by_address(Kind kind, uintptr_t addr);
bool overlaps(uintptr_t a, size_t a_size, uintptr_t b, size_t b_size);

// Every function starts with ENTER, which holds the lock until it returns.
enum {
    ANYWHERE = 0,
    IN_CONTEXT = 1, // needs a current context, and fails after a fault
    UNSAFE = 2,     // breaks a capture in global mode, unless the thread is relaxed
    RESTORES = 4,   // only sets the thread's state, and cannot be made to fail
    ASKS = 8,       // may name the legacy stream without breaking a blocking stream's capture
};
int lock(void);
void unlock(int *held);
int enter(const char *function, int flags);
#define LOCKED __attribute__((cleanup(unlock))) int held = lock()
#define TRY(call) do { int result_ = (call); if (result_) return result_; } while (0)
#define ENTER(flags) LOCKED; TRY(enter(__func__, flags))

// A violation fails the test, whatever the caller does with the result.
int violation(const char *function, const char *rule, int result);
#define REQUIRE(condition, result) do { if (!(condition)) return violation(__func__, #condition, result); } while (0)

// Declares the ABI of a function from a version on. A null function is an ABI that the binding must not use.
void provide(const char *name, int since, void *function);
#define PROVIDE_AS(name, since, function) \
    __attribute__((constructor)) static void provide_##name##since(void) { provide(#name, since, function); }
#define PROVIDE(name, since) PROVIDE_AS(name, since, name)
#define OTHER_ABI(name, since) PROVIDE_AS(name, since, NULL)

extern Context contexts[MAX_GPUS];
Context *current(void);
#define OWNED(o) ((o) && (o)->gpu == current()->gpu)

size_t gpu_bytes_free(int gpu);
int map_anonymous(uintptr_t *addr, size_t size, size_t align, int protection);
bool reachable(uintptr_t addr, size_t size);
int grant_to_peer(uintptr_t addr, size_t size, int gpu, bool writable);
bool numa_attribute(int attribute, int *value);

// Captured work of another stand-in library. graphs counts those that hold it, as a CUDA user object does.
typedef struct Guest {
    uint32_t (*launch)(struct Guest *);    // numbers a launch
    bool (*run)(struct Guest *, uint32_t); // false while that launch must wait
    _Atomic int graphs;
} Guest;

typedef struct Op {
    struct Op *next;
    bool (*run)(struct Op *); // false while it must wait
    uintptr_t dst, src;
    size_t size;
    uint32_t value, width;
    Mark mark;
    void *function; // of a launch
    void *job;      // of an imitation
    Guest *guest;
} Op;

struct Queue {
    Queue *next;
    Op *first, *last;
    uint64_t id, queued, finished;
    int gpu, priority;
    bool blocking;    // synchronises with the legacy stream, which only a capture notices here
    Capture *capture; // takes the work instead
    int branch;       // in the capture, whose origin is 0
    Frontier follows;
};

Queue *new_queue(int gpu, int priority);
Queue *queue_of(const void *stream);
void enqueue(Queue *q, Op op);
uintptr_t host_word(uintptr_t device_address);
Mark end_of(Queue *q);
bool passed(Mark mark);
bool in_use(uintptr_t addr, size_t size);
int check_captures(void);
void capture_op(Queue *q, Op *op);
int capture_record(Queue *q, Object *event);
int capture_wait(Queue *q, Object *event);
int check_implicit(const void *stream, bool breaks);
int check_uncaptured(Object *event);
int note_launch(void *function, Queue *q);
extern Queue *queues;
#define ENTER_STREAM(q, stream, flags) \
    ENTER(IN_CONTEXT | flags); Queue *q = queue_of(stream); REQUIRE(q, INVALID_HANDLE); TRY(check_implicit(stream, !((flags) & ASKS)))
