/* gpumem for C and C++: GPU memory pools with limits, sleep and graphs, model loading, and collectives. Link with -lgpumem.
 *
 * Any thread may call any function. Each returns GPUMEM_OK, or a status that gpumem_last_error explains. The library needs
 * no CUDA toolkit, and runs on host memory where there is no GPU.
 *
 * It holds a Go runtime, so it cannot be unloaded, cannot share a process with another Go runtime, and does not work in a
 * forked child. There, and once the process is exiting, frees do nothing and other calls return GPUMEM_UNAVAILABLE.
 *
 * Within one major version, functions, statuses and flags are only ever added, and a failure that is GPUMEM_ERROR may get a status
 * of its own. A struct may gain fields at its end: set struct_size to its sizeof, and the rest to 0, before passing it. A library
 * that is older than the header leaves such fields alone, and returns GPUMEM_UNSUPPORTED if one that it should read is not 0.
 */
#ifndef GPUMEM_H
#define GPUMEM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPUMEM_ABI_MAJOR 1
#define GPUMEM_ABI_MINOR 0

/* The library's GPUMEM_ABI_MAJOR * 1000 + GPUMEM_ABI_MINOR. A program needs its own major, and at least its own minor. */
uint32_t gpumem_abi_version(void);

/* Errors */

typedef int32_t gpumem_status;
#define GPUMEM_OK 0
#define GPUMEM_ERROR 1           /* any other failure */
#define GPUMEM_OUT_OF_MEMORY 2   /* the pool goes on working */
#define GPUMEM_INVALID 3         /* a NULL, a closed handle, or another argument that could never be right */
#define GPUMEM_UNKNOWN_ADDRESS 4 /* not in a live block */
#define GPUMEM_ASLEEP 5
#define GPUMEM_BUSY 6            /* a live block or a capture is in the way */
#define GPUMEM_UNSUPPORTED 7
#define GPUMEM_NOT_FOUND 8       /* no such file */
#define GPUMEM_DEVICE_LOST 9
#define GPUMEM_UNAVAILABLE 10    /* in a forked child, or during exit */
#define GPUMEM_GROUP_FAILED 11   /* a rank has died or given up, or the ranks made different calls */

/* Describes the calling thread's latest failure, or is "". The text is valid until its next. */
const char *gpumem_last_error(void);

/* Handles are numbers that are never 0 and never used again. */
typedef uint64_t gpumem_device;
typedef uint64_t gpumem_pool;
typedef uint64_t gpumem_graph_pool;
typedef uint64_t gpumem_model;
typedef uint64_t gpumem_group;
typedef uint64_t gpumem_multicast;
typedef uint64_t gpumem_turn;

/* A CUstream or cudaStream_t of the device's primary context. NULL is the default stream. The per-thread default
 * stream is refused. */
typedef void *gpumem_stream;

/* Devices */

/* Opens "cuda:N" or "host". NULL or "" takes $GPUMEM_DEVICE, else cuda:0, else host if there is no GPU. A device has one
 * handle however often it is opened, and stays open. $GPUMEM_TRACE is read when it is first opened. */
gpumem_status gpumem_device_open(const char *name, gpumem_device *device);

typedef struct gpumem_device_info {
    size_t struct_size;
    char name[32];   /* as gpumem_device_open takes it */
    int32_t ordinal; /* the N of "cuda:N", or -1 for the host device */
    size_t memory;
    size_t available; /* what no pool or process holds */
} gpumem_device_info;

gpumem_status gpumem_device_describe(gpumem_device device, gpumem_device_info *info);

/* Limits the GPU memory that all the device's pools reserve between them; 0 is no limit. A pool that runs short takes back the
 * others' idle memory. Lowering a limit takes nothing from live blocks. */
gpumem_status gpumem_device_set_limit(gpumem_device device, size_t limit);

/* Lets kernels and copies on another GPU reach all the device's GPU memory, now and from now on. CUDA's own peer access does not
 * cover it. It returns GPUMEM_UNSUPPORTED if the GPUs have no such link. */
gpumem_status gpumem_device_allow_peer(gpumem_device device, gpumem_device peer);

/* gpumem_pool_trim with a keep of 0, for each of the device's pools. */
gpumem_status gpumem_device_trim(gpumem_device device);

/* The one struct that never grows. */
typedef struct gpumem_counter {
    int64_t current, peak, added, removed;
} gpumem_counter;

/* The GPU memory of all a device's pools. */
typedef struct gpumem_device_stats {
    size_t struct_size;
    gpumem_counter blocks;
    gpumem_counter allocated; /* the blocks' bytes, each rounded up to its alignment */
    gpumem_counter requested; /* the same before rounding */
    gpumem_counter reserved;
    size_t limit;
    size_t idle;      /* reserved, and ready for new blocks */
    size_t pending;   /* freed, but queued work may still touch it */
    int64_t failures; /* requests that did not fit */
    int64_t waits;    /* requests that waited for pending memory */
} gpumem_device_stats;

gpumem_status gpumem_device_get_stats(gpumem_device device, gpumem_device_stats *stats);

#define GPUMEM_RESET_PEAKS 1u  /* each peak becomes the current value */
#define GPUMEM_RESET_TOTALS 2u /* added, removed, failures and waits become 0 */
gpumem_status gpumem_device_reset_stats(gpumem_device device, uint32_t flags);

/* Serves the device's memory page over HTTP until the process ends, at an address such as "127.0.0.1:6060". Port 0 picks a
 * free one. The page asks for no password. *url, if it is wanted, stays valid. */
gpumem_status gpumem_device_serve_page(gpumem_device device, const char *address, const char **url);

/* Pools */

#define GPUMEM_KIND_GPU 0
#define GPUMEM_KIND_HOST 1
#define GPUMEM_KIND_PINNED 2
#define GPUMEM_KIND_MANAGED 3

typedef struct gpumem_pool_config {
    size_t struct_size;
    const char *name; /* for errors and the memory page */
    int32_t kind;     /* a GPUMEM_KIND */
    size_t limit;     /* the most bytes to reserve; 0 is no limit */
} gpumem_pool_config;

/* A config of NULL makes a GPU pool with no limit of its own. */
gpumem_status gpumem_pool_create(gpumem_device device, const gpumem_pool_config *config, gpumem_pool *pool);

/* Waits for the device, and gives all the pool's memory back. It returns GPUMEM_BUSY, and changes nothing, while a block is
 * live, a model is loading into it, a graph pool has some of the memory, or a capture has begun. */
gpumem_status gpumem_pool_close(gpumem_pool pool);

gpumem_status gpumem_pool_set_limit(gpumem_pool pool, size_t limit);

/* Waits for the device, and gives idle memory back until at most keep bytes are reserved. It returns GPUMEM_BUSY during a
 * capture. */
gpumem_status gpumem_pool_trim(gpumem_pool pool, size_t keep);

#define GPUMEM_SLEEP_DISCARD 1u   /* drop the contents instead of saving them */
#define GPUMEM_SLEEP_KEEP_COPY 2u /* keep the pinned memory after the wake, for a quicker next sleep */

/* Waits for the device, saves a GPU pool's contents in pinned memory and gives all its pages back. Until the wake its blocks can
 * be freed, but work that touches one is a fatal CUDA error. It returns GPUMEM_BUSY during a capture. */
gpumem_status gpumem_pool_sleep(gpumem_pool pool, uint32_t flags);

/* Restores every block at its old address, so that graphs still run. If they do not fit, the pool stays asleep. */
gpumem_status gpumem_pool_wake(gpumem_pool pool);

/* Unless unchanged is 0, promises that no work queued from now on writes to the pool's blocks. The next sleep keeps its copy,
 * and later ones copy nothing. An allocation in the pool ends the promise, and a free does not. After writing, promise again. */
gpumem_status gpumem_pool_set_unchanged(gpumem_pool pool, int32_t unchanged);

typedef struct gpumem_pool_stats {
    size_t struct_size;
    size_t limit, reserved, peak_reserved;
    size_t in_use, graphs, pending, rounding, idle; /* these add up to reserved */
    int64_t failures;
    int32_t asleep;
    int32_t unchanged; /* not 0 while that promise holds */
} gpumem_pool_stats;

gpumem_status gpumem_pool_get_stats(gpumem_pool pool, gpumem_pool_stats *stats);

/* A budget that processes share */

typedef struct gpumem_member_config {
    size_t struct_size;
    const char *name;    /* for the server's status, and other members' errors; NULL is the program's */
    uint32_t timeout_ms; /* for the server's answer and the guarantee; 0 is a minute */
    size_t guarantee;    /* bytes that the member always holds */
    size_t turn_size;    /* bytes in all that a turn waits for before it begins, and keeps to its end */
} gpumem_member_config;

/* Puts all the device's GPU pools under the budget of the server at a Unix socket, until the process ends. config may be NULL.
 * It returns GPUMEM_BUSY if the device has joined already, or its pools have GPU memory. From then on, an allocation that does
 * not fit waits for up to a minute for the other members. */
gpumem_status gpumem_device_join_budget(gpumem_device device, const char *socket, const gpumem_member_config *config);

/* Asks for a turn, which has begun once gpumem_turn_wait returns GPUMEM_OK. After its first request, the device's pools may be put
 * to sleep whenever no turn is open, and work that then touches a block is a fatal CUDA error. Turns may overlap. While another
 * member waits for this one, a new turn waits too, unless outer is an open turn of which it is a part. outer may be 0. */
gpumem_status gpumem_turn_request(gpumem_device device, gpumem_turn outer, gpumem_turn *turn);

/* Waits until every block is back at its address. After timeout_ms, unless that is 0, it returns GPUMEM_BUSY, and the request keeps
 * its place. */
gpumem_status gpumem_turn_wait(gpumem_turn turn, uint32_t timeout_ms);

/* Ends a turn, or withdraws the request; each needs one call. It does not wait for queued work, but a sleep does. */
gpumem_status gpumem_turn_end(gpumem_turn turn);

/* Blocks */

/* Takes memory for work on a stream that is not capturing. The alignment is 0 or a power of two up to 2 MiB, and counts as at
 * least 256. *ptr is NULL for a size of 0, and after a failure. If only pending memory is left, it waits for up to a minute. */
gpumem_status gpumem_alloc(gpumem_pool pool, size_t size, size_t alignment, gpumem_stream stream, void **ptr);

/* Does not wait. The memory is reused only after the work that has been queued by now on its stream, and on those given to
 * gpumem_record_stream. Freeing NULL does nothing. */
gpumem_status gpumem_free(void *ptr);

/* A quicker gpumem_free, which the next call of any other function completes. A bad address is reported on standard error.
 * If the block is on device, its stream is linked one way to current, the caller's stream there. Pass 0 for no device. */
void gpumem_free_later(void *ptr, gpumem_device device, gpumem_stream current);

/* Says that another stream uses the block in which ptr lies. It does not order the streams. */
gpumem_status gpumem_record_stream(void *ptr, gpumem_stream stream);

/* In an array of these, only the first needs its struct_size set. */
typedef struct gpumem_block {
    size_t struct_size;
    void *ptr;
    size_t requested;
    size_t size; /* rounded up to the alignment */
    gpumem_pool pool;
    gpumem_graph_pool graph_pool; /* or 0 */
    gpumem_stream stream;
} gpumem_block;

/* Describes the live block in which ptr lies. */
gpumem_status gpumem_find_block(const void *ptr, gpumem_block *block);

/* Lists by address the live blocks of a device or, unless it is 0, of one of its graph pools. It writes up to capacity of
 * them, and sets *count to how many there are. */
gpumem_status gpumem_list_blocks(gpumem_device device, gpumem_graph_pool graph_pool, gpumem_block *blocks, size_t capacity,
                                 size_t *count);

/* Streams
 *
 * Any stream can be used without a word, and destroyed at any time. The GPU memory that it frees then serves it again at once,
 * but serves other streams only after a wait for the whole device. Other kinds of memory, and blocks that were recorded on a
 * second stream, serve no stream until then. That wait comes when memory is short, at a trim, sleep or close, after 64 such
 * streams have ended, and in an allocation or a load once the memory that serves no stream is 256 MiB and as much as the pool
 * has in use. It breaks a capture that gpumem_graph_pool_begin has not announced.
 *
 * An adopted stream is quicker, and its memory serves others as soon as its work has finished. The default stream is always
 * adopted. */

#define GPUMEM_STREAM_PRIVATE 1u /* from now on, share its memory only after a wait for the whole device */

/* Promises that the stream stays valid until gpumem_stream_forget. Adopting it again is harmless. */
gpumem_status gpumem_stream_adopt(gpumem_device device, gpumem_stream stream, uint32_t flags);

/* Call it after the stream's last work has been queued, and before the stream is destroyed. Its blocks stay valid. If it
 * was linked or private, they are reused only after a wait for the whole device. */
gpumem_status gpumem_stream_forget(gpumem_device device, gpumem_stream stream);

/* Says that each of two streams may use the other's blocks with no gpumem_record_stream. What is freed on one then serves
 * any other stream only when both have finished the work that they had by then. Adopt them first: a link to a stream that is
 * not adopted makes both private. */
gpumem_status gpumem_stream_link(gpumem_device device, gpumem_stream first, gpumem_stream second);

/* Graphs
 *
 * A graph pool keeps the memory of graphs that you capture and launch. A block that is freed there is reused only by its later
 * blocks on the same stream, so graphs that share a graph pool must not run at the same time. It knows a stream only by its
 * handle: finish any work that was not captured before you destroy one. Keep other memory that a graph uses alive yourself. */

gpumem_status gpumem_graph_pool_create(gpumem_device device, gpumem_graph_pool *graph_pool);

/* Call these before a capture begins and after it has ended. In between, gpumem queues nothing on your streams, does not
 * wait for the device, and asks about a stream only in a call that names it. The first may wait for the device itself, and
 * waits for any sleep, trim or close of a pool that is under way. */
gpumem_status gpumem_graph_pool_begin(gpumem_graph_pool graph_pool);
gpumem_status gpumem_graph_pool_end(gpumem_graph_pool graph_pool);

/* gpumem_alloc for a stream that may be capturing. The memory is a GPU pool's: it counts against its limit, and sleeps with it. */
gpumem_status gpumem_graph_alloc(gpumem_graph_pool graph_pool, gpumem_pool pool, size_t size, size_t alignment,
                                 gpumem_stream stream, void **ptr);

/* Makes the live blocks those of an earlier gpumem_list_blocks, so that another graph can be captured to follow the one that
 * was newest then. Other live blocks are freed. If one was recorded on another stream, this waits for the device. No other
 * thread may free a block of the graph pool meanwhile. */
gpumem_status gpumem_graph_pool_restore(gpumem_graph_pool graph_pool, const gpumem_block *blocks, size_t count);

/* Call it after the graphs' last launch has been queued. Live blocks stay valid. The memory returns to its pools at the next
 * wait for the whole device, but that below a live block only once the block is freed. */
gpumem_status gpumem_graph_pool_close(gpumem_graph_pool graph_pool);

/* Models */

/* Whether loads read around the page cache. */
#define GPUMEM_DIRECT_IO_AUTO 0 /* for files that are not cached, where the file system allows it */
#define GPUMEM_DIRECT_IO_ON 1   /* or fail with GPUMEM_UNSUPPORTED */
#define GPUMEM_DIRECT_IO_OFF 2

/* Each text may be NULL. The token and headers are for a URL. They are never printed, or sent on to another host. */
typedef struct gpumem_model_config {
    size_t struct_size;
    const char *variant; /* other weights in a folder, such as "fp16" */
    const char *token;   /* a bearer token */
    const char *headers; /* lines of "Name: value" */
    int32_t direct_io;   /* a GPUMEM_DIRECT_IO */
    const char *dtype;   /* "float32", "float16" or "bfloat16": tensors of those three types are described and loaded as this one */
} gpumem_model_config;

/* Reads the headers of a safetensors file, an index or a model's folder. path may be an http or https URL, which for a folder
 * ends in a slash. config may be NULL. */
gpumem_status gpumem_model_open(const char *path, const gpumem_model_config *config, gpumem_model *model);

/* Loaded tensors stay valid. The texts and shapes that the model has given do not. */
gpumem_status gpumem_model_close(gpumem_model model);

typedef struct gpumem_model_info {
    size_t struct_size;
    size_t tensors;
    const char *metadata; /* a JSON object of strings */
    const char *notes;    /* lines that say why the model may not be all that its path stands for; usually "" */
    const char *name;     /* the path, or the URL without its password and query */
    const char *reads;    /* how the last load that succeeded read each file: a JSON array of {file, method, reason, bytes} */
} gpumem_model_info;

gpumem_status gpumem_model_describe(gpumem_model model, gpumem_model_info *info);

typedef struct gpumem_tensor_info {
    size_t struct_size;
    const char *name;
    size_t name_length; /* a name may hold a NUL */
    const char *dtype;  /* such as "bfloat16" */
    size_t ndim;
    const int64_t *shape;
    size_t size; /* in bytes */
} gpumem_tensor_info;

/* Tensors are numbered from 0, in order of name. */
gpumem_status gpumem_model_tensor(gpumem_model model, size_t index, gpumem_tensor_info *info);

/* Loads count tensors into new blocks for gpumem_free, and waits until that is done. indexes has their numbers, or is NULL for the
 * first count. Any stream may use them, so once freed they serve no stream before a wait for the whole device. An empty tensor gets
 * NULL. A load that fails keeps no memory. */
gpumem_status gpumem_model_load(gpumem_model model, gpumem_pool pool, const size_t *indexes, size_t count, void **ptrs);

/* The same into memory of the caller's, of any kind and origin, after the work that is queued on stream. A tensor's memory that
 * touches a pool's addresses must lie in one live block, or the status is GPUMEM_UNKNOWN_ADDRESS. */
gpumem_status gpumem_model_load_into(gpumem_model model, gpumem_device device, gpumem_stream stream, const size_t *indexes,
                                     size_t count, void *const *ptrs);

/* Makes the model's loads fail soon, those under way on other threads and all later ones. It does not wait for them, so close the
 * model only once they have returned. */
gpumem_status gpumem_model_cancel(gpumem_model model);

/* Groups
 *
 * A group is the processes of a job, called ranks, each with one device. All ranks make the collective calls in the same order.
 * A process that calls exit(0), or returns 0 from main, closes its groups. Any other end fails them. */

/* By default, GPU work on multicast memory faults if it runs during or after a failure of the group. Every stream of the
 * process then reports a CUDA error, and the cause goes to standard error. With this flag the work ends quietly with wrong
 * data, so call gpumem_group_check after waiting for a result. */
#define GPUMEM_GROUP_NO_DEVICE_FAULT 1u

typedef struct gpumem_group_config {
    size_t struct_size;
    uint32_t flags;
    uint32_t timeout_ms;           /* for the join and each collective call; 0 is 10 minutes */
    uint32_t heartbeat_timeout_ms; /* after which a stopped or unreachable rank counts as dead; 0 is 30 seconds */
    const char *device;            /* as gpumem_device_open takes it; with NULL or "cuda", a node's ranks take its GPUs in turn */
} gpumem_group_config;

/* Collective. Waits for all the ranks that torchrun, mpirun or another launcher started. With no launcher the group has one
 * rank. config may be NULL. */
gpumem_status gpumem_group_join(const gpumem_group_config *config, gpumem_group *group);

typedef struct gpumem_group_info {
    size_t struct_size;
    int32_t rank, size;
    int32_t local_rank; /* among the ranks of its node */
    gpumem_device device;
} gpumem_group_info;

gpumem_status gpumem_group_describe(gpumem_group group, gpumem_group_info *info);

/* Collective. Waits for all ranks, but not for their streams. */
gpumem_status gpumem_group_barrier(gpumem_group group);

/* Returns GPUMEM_GROUP_FAILED, with the rank at fault and the cause, if the group has failed. It does not wait. */
gpumem_status gpumem_group_check(gpumem_group group);

/* Fails the group on every rank, which ends all their waits, also in gpumem_group_close. reason may be NULL. */
gpumem_status gpumem_group_fail(gpumem_group group, const char *reason);

/* Collective. Closes the group's multicast memory, with the rules of gpumem_multicast_close, and then the group. */
gpumem_status gpumem_group_close(gpumem_group group);

/* Multicast memory
 *
 * It comes as one block for each rank, or as a pool of user buffers. Making either is collective, succeeds on all ranks or on
 * none, and may wait for the device, so do it outside captures. */

typedef struct gpumem_multicast_config {
    size_t struct_size;
    size_t size; /* of each rank's block */
} gpumem_multicast_config;

/* Gives every rank a zeroed block that all the others can reach. */
gpumem_status gpumem_multicast_create(gpumem_group group, const gpumem_multicast_config *config, gpumem_multicast *memory);

#define GPUMEM_ALL_RANKS (-1)

/* Finds size bytes at an offset in a rank's block. GPUMEM_ALL_RANKS gives the address for multimem instructions, or
 * GPUMEM_UNSUPPORTED where the ranks have no NVSwitch. */
gpumem_status gpumem_multicast_address(gpumem_multicast memory, int32_t rank, size_t offset, size_t size, void **ptr);

typedef struct gpumem_multicast_info {
    size_t struct_size;
    char description[512]; /* one line on the path that the ranks chose, and why */
} gpumem_multicast_info;

gpumem_status gpumem_multicast_describe(gpumem_multicast memory, gpumem_multicast_info *info);

/* Collective. Waits for every rank's device, and unmaps the blocks or the user buffers. Launch no graph that uses them
 * afterwards. It returns GPUMEM_BUSY, and changes nothing, during a capture that gpumem_graph_pool_begin has announced, and
 * breaks any other. After any other failure the handle is closed too. */
gpumem_status gpumem_multicast_close(gpumem_multicast memory);

typedef struct gpumem_userbuf_config {
    size_t struct_size;
    size_t buffer_size; /* the most that one acquire can ask for */
    size_t min_slots;   /* the buffers to make at once; 0 is up to eight small ones, or one large one */
    size_t max_slots;   /* 0 is no limit */
} gpumem_userbuf_config;

/* Makes a pool of user buffers. All ranks acquire and release them in the same order. */
gpumem_status gpumem_userbuf_create(gpumem_group group, const gpumem_userbuf_config *config, gpumem_multicast *pool);

/* Takes a buffer, aligned to 256 and not cleared, for work on a stream. If none is free the pool grows, which is collective.
 *
 * On a capturing stream the pool cannot grow, and capture_key must not be 0. The buffer then serves only captures with that
 * key until the pool closes, so graphs with the same key must not run at the same time. Other streams ignore the key.
 * A graph cannot wait for the buffer's earlier users, so launch it after their work. */
gpumem_status gpumem_userbuf_acquire(gpumem_multicast pool, size_t size, gpumem_stream stream, uint64_t capture_key, void **ptr);

/* Does not wait. The buffer's next user follows the work queued by now on this stream, on the one that acquired it and on those
 * of its collectives. Keep a buffer that was acquired outside a capture until the last launch of any graph that uses it. */
gpumem_status gpumem_userbuf_release(gpumem_multicast pool, void *ptr, gpumem_stream stream);

/* Collectives
 *
 * These queue work on a stream, or add it to that stream's capture. Graphs that use the same memory must not run at the same
 * time, or beside its other calls. Adopt the streams: a call that follows one on another stream which was not adopted waits for
 * the whole device. On the host device the stream is ignored, and each call waits for its work.
 *
 * A call with a bad argument queues nothing, so the other ranks go on waiting. Repeat it, or fail the group. */

/* Dense, row-major memory. A collective's tensors lie in this rank's block, or in acquired buffers of the pool, at the same
 * place on every rank. */
typedef struct gpumem_tensor {
    size_t struct_size;
    void *ptr;
    const char *dtype; /* such as "bfloat16" */
    size_t ndim;
    int64_t shape[8];
} gpumem_tensor;

/* The nth wait passes at the other rank's nth signal, and a barrier once every rank's stream has reached it. Later work sees
 * what those streams wrote before. These three are not for a pool. */
gpumem_status gpumem_multicast_signal(gpumem_multicast memory, gpumem_stream stream, int32_t to);
gpumem_status gpumem_multicast_wait(gpumem_multicast memory, gpumem_stream stream, int32_t from);
gpumem_status gpumem_multicast_barrier(gpumem_multicast memory, gpumem_stream stream);

/* Replaces x, of float32, float16 or bfloat16, with its sum over the ranks. Every rank gets the same bits. */
gpumem_status gpumem_all_reduce(gpumem_multicast memory, gpumem_stream stream, const gpumem_tensor *x);

/* Copies root's x to every rank's. */
gpumem_status gpumem_broadcast(gpumem_multicast memory, gpumem_stream stream, const gpumem_tensor *x, int32_t root);

/* x is one equal part for each rank. Each has filled its own, and gets the others. */
gpumem_status gpumem_all_gather(gpumem_multicast memory, gpumem_stream stream, const gpumem_tensor *x);

/* All its tensors are aligned to 16 bytes. */
typedef struct gpumem_norm {
    size_t struct_size;
    const gpumem_tensor *x;   /* [..., hidden], of float16 or bfloat16 */
    const gpumem_tensor *out; /* x's shape, apart from x; of x's type, "float8_e4m3fn" or "float4_e2m1fn" */
    /* These four have x's type, and may be any memory of the device. Of a pool's, they may be in a live block or in what a
     * graph pool keeps. All but weight may be NULL. */
    const gpumem_tensor *weight, *bias; /* [hidden] */
    const gpumem_tensor *residual;      /* added to the sum; it receives the result unless there is a residual_out */
    const gpumem_tensor *residual_out;
    const gpumem_tensor *block_scales; /* for float4, else NULL: gpumem_block_scales_size elements of "float8_e4m3fn" or "uint8" */
    float epsilon; /* over 0 */
    float scale;   /* for float8 and float4, which hold the result divided by it */
} gpumem_norm;

/* Sums x over the ranks, adds the residual, and writes the RMSNorm of that to out. Each rank's residual may then be
 * right only in its own rows, which is all that the next such call of the same shape needs. */
gpumem_status gpumem_all_reduce_norm(gpumem_multicast memory, gpumem_stream stream, const gpumem_norm *norm);

/* Makes every row of a residual right on every rank. For this it must lie in the block, or in a buffer of the pool. */
gpumem_status gpumem_gather_residual(gpumem_multicast memory, gpumem_stream stream, const gpumem_tensor *residual);

/* The bytes of the scales, in TensorRT-LLM's tiled layout, of a float4 result of [tokens, hidden]. */
gpumem_status gpumem_block_scales_size(size_t tokens, size_t hidden, size_t *size);

#ifdef __cplusplus
}
#endif

#endif
