// What the test programs share.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "gpumem.h"

#define MIB ((size_t)1 << 20)
#define SIZED(type, name) type name = {.struct_size = sizeof(type)}
#define CHECK(condition) check(!!(condition), #condition, __LINE__)
#define OK(call) CHECK((call) == GPUMEM_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(gpumem_last_error(), words))

static void check(int passed, const char *what, int line) {
    if (passed) return;
    fprintf(stderr, "line %d: %s\nthe last error is: %s\n", line, what, gpumem_last_error());
    _exit(1);
}
