// The peers' side of workload.go.
#pragma once

#include <utility>

#include "serve.h"

// replay runs one workload several times over, and leaves the allocator with nothing reserved.
template <class Allocator>
Answer replay(Allocator allocator) {
  size_t passes = read_number(), slot_count = read_number(), stream_count = read_number();
  size_t limit = read_number(), budget = read_number();
  std::vector<Op> setup = read_ops(), timed = read_ops(), teardown = read_ops();
  std::vector<CUstream> streams = lasting_streams(stream_count);
  allocator.set_limit(limit);

  std::vector<void*> slots(slot_count);
  auto run = [&](const std::vector<Op>& ops) {
    for (const Op& op : ops) {
      void*& block = slots[op.slot];
      if (op.size > 0) {
        block = allocator.alloc(op.size, streams[op.stream]);
      } else if (op.size == 0) {
        block = nullptr;
      } else if (block) {
        allocator.free(std::exchange(block, nullptr), streams[op.stream]);
      }
    }
  };

  Answer answer;
  try {
    double warm = 0;
    for (size_t pass = 0; pass < passes && (budget == 0 || warm < budget); pass++) {
      run(setup);
      answer.nanoseconds.push_back(nanoseconds([&] { run(timed); }));
      if (pass > 0) warm += answer.nanoseconds.back();
      run(teardown);
      synchronize(streams);
    }
  } catch (const OutOfMemory&) {
    answer.out_of_memory = true;
    synchronize(streams);  // after which any stream may free
    for (void* block : slots)
      if (block) allocator.free(block, streams[0]);
    synchronize(streams);
  }
  answer.peak_reserved = allocator.peak_reserved();
  allocator.reset();
  return answer;
}
