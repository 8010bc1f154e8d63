// Loads libgpumem at its first use, so that a process can still fork between the install and then.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <string>

#include "gpumem.h"

namespace gpumem_torch {

#define GPUMEM_FUNCTIONS(X) \
    X(abi_version) X(last_error) X(device_open) X(device_describe) X(device_set_limit) X(device_allow_peer) X(device_trim) \
    X(device_get_stats) X(device_reset_stats) X(pool_create) X(pool_get_stats) X(alloc) X(free_later) X(record_stream) \
    X(find_block) X(list_blocks) X(stream_adopt) X(stream_link) X(graph_pool_create) X(graph_pool_begin) X(graph_pool_end) \
    X(graph_alloc) X(graph_pool_restore) X(graph_pool_close) X(device_join_budget)

struct Library {
#define GPUMEM_DECLARE(name) decltype(&gpumem_##name) name;
    GPUMEM_FUNCTIONS(GPUMEM_DECLARE)
};

// It is filled in before the first device opens.
inline Library lib;

inline void load_library(const std::string &path) {
    void *file = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(file, "gpumem: cannot load its library: ", dlerror());
#define GPUMEM_FIND(name) \
    lib.name = reinterpret_cast<decltype(lib.name)>(dlsym(file, "gpumem_" #name)); \
    TORCH_CHECK(lib.name, "gpumem: ", path, " lacks gpumem_" #name "; use the libgpumem.so of this package's version");
    GPUMEM_FUNCTIONS(GPUMEM_FIND)
    uint32_t version = lib.abi_version();
    TORCH_CHECK(version / 1000 == GPUMEM_ABI_MAJOR && version >= GPUMEM_ABI_MAJOR * 1000 + GPUMEM_ABI_MINOR, "gpumem: ", path,
                " has version ", version / 1000, ".", version % 1000, " of the ABI, and this package needs ", GPUMEM_ABI_MAJOR,
                ".", GPUMEM_ABI_MINOR);
}

inline void check(gpumem_status status) { TORCH_CHECK(status == GPUMEM_OK, lib.last_error()); }

// A struct of zeros that knows its size.
template <typename Struct> Struct sized() {
    Struct value{};
    value.struct_size = sizeof value;
    return value;
}

// Tensors are freed after static destructors have run, so shared state is never destroyed.
template <typename State> State &immortal() {
    static State &state = *new State;
    return state;
}

} // namespace gpumem_torch
