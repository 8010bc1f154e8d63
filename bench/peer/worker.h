// The peers' side of worker.go.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>

#include "serve.h"

// LiveBytes counts a buffer from the return of its allocation to the call of its free.
struct LiveBytes {
  std::atomic<int64_t> current = 0, peak = 0;

  void add(int64_t bytes) {
    int64_t sum = current += bytes, seen = peak;
    while (sum > seen && !peak.compare_exchange_weak(seen, sum)) continue;
  }
};

// Worker serves requests on its own stream.
template <class Allocator>
struct Worker {
  struct Buffer {
    void* block;  // null once freed
    uint64_t size;
  };

  Allocator& allocator;
  CUstream stream;
  CUfunction layer;
  LiveBytes& live;
  uint8_t mark;            // every byte of input
  uint8_t *input, *reply;  // pinned
  size_t reply_bytes;
  std::vector<Buffer> buffers = {};

  // serve appends the time of each allocation to times. If it throws, call free_all.
  void serve(const std::vector<Op>& request, std::vector<double>& times) {
    for (const Op& op : request) {
      if (op.size < 0) {
        free(buffers[op.slot]);
        continue;
      }
      void* block;
      times.push_back(nanoseconds([&] { block = allocator.alloc(op.size, stream); }));
      live.add(op.size);
      buffers.push_back({block, static_cast<uint64_t>(op.size)});
      compute(op.slot);
    }
    check_reply();
    free_all();
  }

  void free(Buffer& buffer) {
    if (!buffer.block) return;
    live.add(-static_cast<int64_t>(buffer.size));
    allocator.free(buffer.block, stream);
    buffer.block = nullptr;
  }

  void free_all() {
    for (Buffer& buffer : buffers) free(buffer);
    buffers.clear();
  }

  // compute queues the work that writes a new buffer.
  void compute(size_t slot) {
    constexpr uint64_t threads = 256, most_blocks = 1024;
    Buffer& out = buffers[slot];
    if (slot == 0) {
      CU(cuMemcpyAsync, address(out.block), address(input), out.size, stream);
      return;
    }
    Buffer& in = buffers[slot - 1];
    void* params[] = {&out.block, &out.size, &in.block, &in.size};
    unsigned blocks = std::min(out.size / 16 / threads + 1, most_blocks);
    CU(cuLaunchKernel, layer, blocks, 1, 1, threads, 1, 1, 0, stream, params, nullptr);
  }

  void check_reply() {
    const Buffer& last = buffers.back();
    std::memset(reply, 0, reply_bytes);
    CU(cuMemcpyAsync, address(reply), address(last.block) + last.size - reply_bytes, reply_bytes, stream);
    CU(cuStreamSynchronize, stream);
    uint32_t got, want = 0x01010101u * mark + buffers.size() - 1;
    std::memcpy(&got, reply, sizeof got);
    if (got != want)
      throw std::runtime_error("a reply begins with " + std::to_string(got) + ", not " + std::to_string(want));
  }
};
