// The peers' side of turns.go.
#pragma once

#include <algorithm>

#include "serve.h"

// turns serves one request at a time, each on the next stream, and leaves the allocator with nothing reserved.
template <class Allocator>
Answer turns(Allocator allocator) {
  size_t stream_count = read_number(), limit = read_number(), warm_up = read_number(), budget = read_number();
  std::vector<Op> requests = read_ops();
  std::vector<CUstream> streams = lasting_streams(stream_count), spent;
  allocator.set_limit(limit);

  Answer answer;
  double start = 0;
  for (size_t i = 0; i < requests.size() && !answer.out_of_memory; i++) {
    if (i == warm_up) start = now();
    if (i > warm_up && now() - start > budget) break;
    CUstream stream = stream_count ? streams[i % stream_count] : new_stream();
    size_t size = requests[i].size;
    try {
      void* block;
      double elapsed = nanoseconds([&] { block = allocator.alloc(size, stream); });
      if (i >= warm_up) answer.nanoseconds.push_back(elapsed);
      answer.peak_live = std::max<uint64_t>(answer.peak_live, size);
      CU(cuMemsetD8Async, address(block), 1, size, stream);
      allocator.free(block, stream);
    } catch (const OutOfMemory&) {
      answer.out_of_memory = true;
    }
    CU(cuStreamSynchronize, stream);
    if (stream_count) continue;
    if (Allocator::needs_old_streams) {
      spent.push_back(stream);
    } else {
      CU(cuStreamDestroy, stream);
    }
  }
  answer.peak_reserved = allocator.peak_reserved();
  allocator.reset();
  for (CUstream stream : spent) CU(cuStreamDestroy, stream);
  return answer;
}
