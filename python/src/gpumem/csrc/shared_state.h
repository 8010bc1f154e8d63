// Recognises what PyTorch allocates on first use and then keeps for every model: cuBLAS's workspaces, and the random number
// generator's state for graphs. In a named pool, these would sleep while other models use them.
//
// The allocator is told only a size, which a tensor may have too. So it looks for their makers on the stack.
#pragma once

#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <vector>

#include "library.h"

namespace gpumem_torch {

class SharedState {
  public:
    SharedState() {
        void *file = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
        if (!file) return;
        find(file, "_ZN2at4cuda24getCurrentCUDABlasHandleEv", workspace_makers_);
        find(file, "_ZN2at4cuda24getCurrentCUDABlasHandleEb", workspace_makers_);
        find(file, "_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode", generator_makers_);
        complete_ = !workspace_makers_.empty() && !generator_makers_.empty();
        find(file, "_ZN2at4cuda22getCUDABlasLtWorkspaceEv", workspace_makers_);
        if (!workspace_makers_.empty()) dl_iterate_phdr(find_code, this);
    }

    // Whether this PyTorch has the functions that are looked for.
    bool is_recognisable() const { return complete_; }

    // caller is the address that the allocator returns to. Tensors come from another library, and so cost no look at the stack.
    bool is_being_allocated(size_t size, gpumem_stream stream, void *caller) const {
        // No capture begins on the default stream.
        if (size == sizeof(int64_t)) return stream && is_on_stack(generator_makers_, generator_depth);
        return size % 1024 == 0 && reinterpret_cast<uintptr_t>(caller) - code_start_ < code_size_ &&
               is_on_stack(workspace_makers_, workspace_depth);
    }

  private:
    using Functions = std::vector<uintptr_t>;

    // The frames to look at, ours included. The generator's state is a tensor, and comes through the dispatcher.
    static constexpr int workspace_depth = 10, generator_depth = 28;

    static void find(void *file, const char *symbol, Functions &functions) {
        if (void *function = dlsym(file, symbol)) functions.push_back(reinterpret_cast<uintptr_t>(function));
    }

    static int find_code(dl_phdr_info *file, size_t, void *state) {
        auto &self = *static_cast<SharedState *>(state);
        for (auto *segment = file->dlpi_phdr; segment < file->dlpi_phdr + file->dlpi_phnum; segment++) {
            uintptr_t start = file->dlpi_addr + segment->p_vaddr;
            if (segment->p_type != PT_LOAD || self.workspace_makers_[0] - start >= segment->p_memsz) continue;
            self.code_start_ = start, self.code_size_ = segment->p_memsz;
            return 1;
        }
        return 0;
    }

    static bool is_on_stack(const Functions &functions, int depth) {
        struct Search {
            const Functions &functions;
            int frames_left;
            bool found;
        } search{functions, depth, false};
        auto visit = [](_Unwind_Context *frame, void *state) {
            auto &search = *static_cast<Search *>(state);
            search.found = std::ranges::count(search.functions, _Unwind_GetRegionStart(frame)) > 0;
            return search.found || --search.frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
        };
        _Unwind_Backtrace(visit, &search);
        return search.found;
    }

    Functions workspace_makers_, generator_makers_;
    uintptr_t code_start_ = 0, code_size_ = 0; // of libtorch_cuda.so
    bool complete_ = false;
};

} // namespace gpumem_torch
