// The record of everything that callers hold.
#include "standin.h"

Object *objects;
static Object *dead;

Object *create(Kind kind, int gpu, uintptr_t addr, size_t size) {
    Object *o = dead ? dead : calloc(1, sizeof *o);
    dead = o->next;
    memset(o, 0, sizeof *o);
    o->next = objects, o->kind = kind, o->gpu = gpu, o->addr = addr, o->size = size;
    return objects = o;
}

void destroy(Object *o) {
    Object **link = &objects;
    while (*link != o) link = &(*link)->next;
    *link = o->next;
    o->kind = DEAD;
    o->next = dead;
    dead = o;
}

Object *by_handle(Kind kind, const void *handle) {
    EACH(o, kind) if (o == handle) return o;
    return NULL;
}

Object *by_address(Kind kind, uintptr_t addr) {
    EACH(o, kind) if (addr - o->addr < o->size) return o;
    return NULL;
}

bool overlaps(uintptr_t a, size_t a_size, uintptr_t b, size_t b_size) {
    return a && b && a < b + b_size && b < a + a_size;
}
