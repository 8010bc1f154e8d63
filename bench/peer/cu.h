// Calling the CUDA driver.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <vector>

// OutOfMemory is an answer rather than a failure, when an allocator under test throws it.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] inline void fail(const char* function, CUresult code) {
  std::string text = std::string(function) + " gave CUDA error " + std::to_string(code);
  if (code == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(text);
  throw std::runtime_error(text);
}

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
    if (CUresult code = call(__VA_ARGS__); code != CUDA_SUCCESS) fail(#function, code);             \
  } while (0)

inline CUdeviceptr address(void* block) { return reinterpret_cast<CUdeviceptr>(block); }

inline CUstream new_stream() {
  CUstream stream;
  CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return stream;
}

// lasting_streams gives the same streams each time. They are kept for good, since an allocator may remember them.
inline std::vector<CUstream> lasting_streams(size_t count) {
  static std::vector<CUstream> streams;
  while (streams.size() < count) streams.push_back(new_stream());
  return {streams.begin(), streams.begin() + count};
}

inline void synchronize(const std::vector<CUstream>& streams) {
  for (CUstream stream : streams) CU(cuStreamSynchronize, stream);
}
