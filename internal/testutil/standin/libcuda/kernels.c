// Modules and launches. A module is PTX, of which only the kernels' names and parameters are read.
#include "kernels.h"
#include <stdio.h>

enum { INVALID_PTX = 218, NOT_FOUND = 500, MAX_THREADS = 1024, DEFAULT_SHARED = 48 << 10, MAX_SHARED = 96 << 10 };

typedef struct Function {
    struct Function *next;
    Object *module; // null once unloaded
    Imitation *imitation;
    size_t params, sizes[128];
    unsigned shared;
    Mark last_launch;
} Function;

static Function *functions; // never freed, so that a stale handle is noticed
static struct { const char *name; Imitation *imitation; } imitations[32];
static int imitation_count;

void imitate(const char *name, Imitation *imitation) {
    imitations[imitation_count].name = name;
    imitations[imitation_count++].imitation = imitation;
}

static bool loaded(const Function *wanted) {
    for (Function *f = functions; f; f = f->next)
        if (f == wanted) return OWNED(f->module);
    return false;
}

static int cuModuleLoadDataEx(Object **module, const char *image, unsigned count, const int *options, void **values) {
    enum { ERROR_LOG = 5, ERROR_LOG_SIZE = 6 };
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(count == 2 && options[0] == ERROR_LOG && options[1] == ERROR_LOG_SIZE, INVALID_VALUE);
    REQUIRE(strncmp(image, "\xef\xbb\xbf", 3), INVALID_PTX);
    const char *mistake = strstr(image, "nonsense");
    if (mistake) {
        snprintf(values[0], (size_t)values[1], "ptxas error: Not a name of any known instruction: '%.12s'", mistake);
        return INVALID_PTX;
    }
    *module = create(MODULE, current()->gpu, 0, 0);
    (*module)->module.text = strdup(image);
    return OK;
}
PROVIDE(cuModuleLoadDataEx, 2010)

static int cuModuleUnload(Object *module) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(by_handle(MODULE, module) && OWNED(module), INVALID_HANDLE);
    for (Function *f = functions; f; f = f->next) {
        if (f->module != module) continue;
        REQUIRE(passed(f->last_launch), INVALID_VALUE);
        f->module = NULL;
    }
    free(module->module.text);
    destroy(module);
    return OK;
}
PROVIDE(cuModuleUnload, 2000)

// Reads a list such as ".param .u64 a, .param .align 4 .b8 b[12])".
static void read_params(Function *f, const char *list) {
    const char *end = strchr(list, ')');
    while ((list = strstr(list, ".param")) && list < end) {
        const char *type = strchr(list + 1, '.');
        if (!strncmp(type, ".align", 6)) type = strchr(type + 1, '.');
        list = type + strcspn(type, "[,)");
        f->sizes[f->params++] = atoi(type + 2) / 8 * (*list == '[' ? atoi(list + 1) : 1);
    }
}

static int cuModuleGetFunction(Function **out, Object *module, const char *name) {
    ENTER(IN_CONTEXT | UNSAFE);
    REQUIRE(by_handle(MODULE, module) && OWNED(module), INVALID_HANDLE);
    const char *at = module->module.text;
    size_t length = strlen(name);
    while ((at = strstr(at, ".entry ")) && (at += 7, strncmp(at, name, length) || at[length] != '(')) continue;
    if (!at) return NOT_FOUND;
    Function *f = calloc(1, sizeof *f);
    *f = (Function){.next = functions, .module = module, .shared = DEFAULT_SHARED};
    read_params(f, at);
    for (int i = 0; i < imitation_count; i++)
        if (!strcmp(imitations[i].name, name)) f->imitation = imitations[i].imitation;
    *out = functions = f;
    return OK;
}
PROVIDE(cuModuleGetFunction, 2000)

#define ENTER_FUNCTION(f) ENTER(IN_CONTEXT); REQUIRE(loaded(f), INVALID_HANDLE)

static int cuFuncGetAttribute(int *value, int attribute, Function *f) {
    enum { MAX_THREADS_PER_BLOCK = 0 };
    ENTER_FUNCTION(f);
    REQUIRE(attribute == MAX_THREADS_PER_BLOCK, INVALID_VALUE);
    *value = MAX_THREADS;
    return OK;
}
PROVIDE(cuFuncGetAttribute, 2020)

static int cuFuncSetAttribute(Function *f, int attribute, int value) {
    enum { MAX_DYNAMIC_SHARED = 8 };
    ENTER_FUNCTION(f);
    REQUIRE(attribute == MAX_DYNAMIC_SHARED && value >= 0, INVALID_VALUE);
    if (value > MAX_SHARED) return INVALID_VALUE;
    f->shared = value;
    return OK;
}
PROVIDE(cuFuncSetAttribute, 9000)

static int cuFuncGetParamInfo(Function *f, size_t index, size_t *offset, size_t *size) {
    ENTER_FUNCTION(f);
    if (index >= f->params) return INVALID_VALUE;
    *offset = 0, *size = f->sizes[index];
    return OK;
}
PROVIDE(cuFuncGetParamInfo, 12040)

int note_launch(void *function, Queue *q) {
    Function *f = function;
    REQUIRE(loaded(f), INVALID_HANDLE);
    f->last_launch = end_of(q);
    return OK;
}

static bool finish(Op *op) { return op; }

static int cuLaunchKernel(Function *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                          unsigned shared, void *stream, void **params, void **extra) {
    ENTER_STREAM(q, stream, ANYWHERE);
    REQUIRE(loaded(f), INVALID_HANDLE);
    REQUIRE(gx && gy && gz && gx < 1u << 31 && gy < 1 << 16 && gz < 1 << 16, INVALID_VALUE);
    REQUIRE(bx && by && bz && bz <= 64 && (uint64_t)bx * by * bz <= MAX_THREADS, INVALID_VALUE);
    REQUIRE(shared <= f->shared && !extra, INVALID_VALUE);
    for (size_t i = 0; i < f->params; i++) REQUIRE(params && params[i], INVALID_VALUE);
    if (f->imitation) TRY(f->imitation(q, params));
    enqueue(q, (Op){.run = finish, .function = f});
    return q->capture ? OK : note_launch(f, q);
}
PROVIDE(cuLaunchKernel, 4000)
