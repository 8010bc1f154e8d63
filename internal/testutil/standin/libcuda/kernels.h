// The stand-in runs no PTX. A kernel that tests need has an imitation in C, and launching any other does nothing.
#pragma once
#include "standin.h"

// An imitation checks its arguments and queues operations.
typedef int Imitation(Queue *q, void **params);
void imitate(const char *name, Imitation *imitation);
#define IMITATE(name) \
    __attribute__((constructor)) static void imitate_##name(void) { imitate(#name, name); }
#define PARAM(type, i) (*(type *)params[i])
