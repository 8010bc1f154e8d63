// What other calls need to know of fabric handles and multicast objects.
#pragma once
#include "standin.h"

// Not the pages' own, so that assuming so shows.
#define MULTICAST_GRANULARITY (2 * GRANULARITY)

enum { DESCRIPTOR = 1, FABRIC = 8 };

// A multicast object. Its handles are pages, whose file only names it.
typedef struct Team {
    struct Team *next;
    uint64_t inode;
    int devices;
    unsigned joined; // a bit for each GPU
    Object *bound[MAX_GPUS];
} Team;

Team *team_of(int fd);
bool fabric_attribute(int attribute, int *value);
bool switch_loses_data(void);
int admit_handle_types(uint64_t types);
int admit_mapping(const Team *t, uintptr_t addr);
void name_on_fabric(uint64_t handle[8], int fd);
int find_on_fabric(const uint64_t handle[8]);
