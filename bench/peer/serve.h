// What the peer programs share. A peer takes a GPU's ordinal as its argument, reads requests from standard input and
// answers each with a line of JSON. On any failure it prints the reason to standard error and exits.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

// The driver is loaded at run time because its folder is often not one that the linker searches.
inline void* driver_symbol(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("cannot load ") + name + " from libcuda.so.1");
  return symbol;
}

// CU calls the driver and throws on failure. Quoting in a second macro lets cuda.h add its version suffix first.
#define QUOTE(name) #name
#define CU(function, ...)                                                                           \
  do {                                                                                              \
    static const auto call = reinterpret_cast<decltype(&function)>(driver_symbol(QUOTE(function))); \
    if (CUresult code = call(__VA_ARGS__); code != CUDA_SUCCESS)                                    \
      throw std::runtime_error(#function " gave CUDA error " + std::to_string(code));               \
  } while (0)

// Op has the layout of op in workload.go.
struct Op {
  int64_t size;  // negative for a free
  uint32_t slot, stream;
};

struct Answer {
  std::vector<double> nanoseconds;  // one for each pass
  uint64_t peak_reserved = 0;
};

using Requests = std::map<std::string, std::function<Answer()>>;

inline size_t read_number() {
  size_t number;
  if (!std::cin.read(reinterpret_cast<char*>(&number), sizeof number)) throw std::runtime_error("short request");
  return number;
}

inline std::vector<Op> read_ops() {
  std::vector<Op> ops(read_number());
  if (!std::cin.read(reinterpret_cast<char*>(ops.data()), ops.size() * sizeof(Op)))
    throw std::runtime_error("short request");
  return ops;
}

template <class Work>
double nanoseconds(Work work) {
  auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

// replay runs one workload several times over, and leaves the allocator with nothing reserved.
template <class Allocator>
Answer replay(Allocator& allocator) {
  size_t passes = read_number(), slot_count = read_number(), stream_count = read_number();
  std::vector<Op> setup = read_ops(), timed = read_ops(), teardown = read_ops();

  // Streams are kept for good, since an allocator may remember them.
  static std::vector<CUstream> streams;
  while (streams.size() < stream_count) CU(cuStreamCreate, &streams.emplace_back(), CU_STREAM_NON_BLOCKING);

  std::vector<void*> slots(slot_count);
  auto run = [&](const std::vector<Op>& ops) {
    for (const Op& op : ops) {
      void*& block = slots[op.slot];
      if (op.size > 0) {
        block = allocator.alloc(op.size, streams[op.stream]);
      } else if (op.size == 0) {
        block = nullptr;
      } else if (block) {
        allocator.free(block, streams[op.stream]);
      }
    }
  };

  Answer answer;
  for (size_t pass = 0; pass < passes; pass++) {
    run(setup);
    answer.nanoseconds.push_back(nanoseconds([&] { run(timed); }));
    run(teardown);
    for (CUstream stream : streams) CU(cuStreamSynchronize, stream);
  }
  answer.peak_reserved = allocator.peak_reserved();
  allocator.reset();
  return answer;
}

inline void print(const Answer& answer) {
  std::cout << "{\"peak_reserved\":" << answer.peak_reserved << ",\"nanoseconds\":[";
  const char* separator = "";
  for (double time : answer.nanoseconds) {
    std::cout << separator << std::fixed << time;
    separator = ",";
  }
  std::cout << "]}" << std::endl;
}

// serve makes the GPU's primary context current, calls start, and answers the requests that it returns.
inline int serve(int argc, char** argv, Requests (*start)(CUdevice)) {
  try {
    if (argc != 2) throw std::runtime_error("want one argument, the GPU's ordinal");
    CUdevice device;
    CUcontext context;
    CU(cuInit, 0);
    CU(cuDeviceGet, &device, std::stoi(argv[1]));
    CU(cuDevicePrimaryCtxRetain, &context, device);
    CU(cuCtxSetCurrent, context);
    Requests requests = start(device);
    for (std::string name; std::getline(std::cin, name);) {
      if (!requests.count(name)) throw std::runtime_error("unknown request " + name);
      print(requests[name]());
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << std::endl;
    return 1;
  }
}
