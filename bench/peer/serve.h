// What the peer programs share. A peer takes a GPU's ordinal as its argument, reads requests from standard input and
// answers each with a line of JSON. On any failure it prints the reason to standard error and exits.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "cu.h"

// Op has the layout of op in workload.go.
struct Op {
  int64_t size;  // negative for a free
  uint32_t slot, stream;
};

// Answer is answer in peer.go.
struct Answer {
  std::vector<double> nanoseconds;
  uint64_t peak_reserved = 0, peak_live = 0;
  double elapsed = 0;
  bool out_of_memory = false;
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

inline std::string read_text() {
  std::string text(read_number(), 0);
  if (!std::cin.read(text.data(), text.size())) throw std::runtime_error("short request");
  return text;
}

// now is in nanoseconds.
inline double now() {
  static const auto started = std::chrono::steady_clock::now();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - started).count();
}

template <class Work>
double nanoseconds(Work work) {
  double start = now();
  work();
  return now() - start;
}

inline void print(const Answer& answer) {
  std::cout << "{\"peak_reserved\":" << answer.peak_reserved << ",\"peak_live\":" << answer.peak_live;
  std::cout << ",\"elapsed\":" << std::fixed << answer.elapsed;
  std::cout << ",\"out_of_memory\":" << std::boolalpha << answer.out_of_memory << ",\"nanoseconds\":[";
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
