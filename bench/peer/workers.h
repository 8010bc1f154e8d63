// The peers' side of workers.go.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "worker.h"

// Tickets is a counting semaphore. libstdc++'s own spins, and some of its releases lose wake-ups.
class Tickets {
 public:
  void give() {
    {
      std::lock_guard lock(mutex_);
      count_++;
    }
    given_.notify_one();
  }

  void take() {
    std::unique_lock lock(mutex_);
    given_.wait(lock, [this] { return count_ > 0; });
    count_--;
  }

 private:
  std::mutex mutex_;
  std::condition_variable given_;
  size_t count_ = 0;
};

// dispatch gives each worker a thread, and lets the requests in by their order.
template <class Allocator>
Answer dispatch(std::vector<Worker<Allocator>>& workers, const std::vector<std::vector<Op>>& requests, size_t warm_up,
                size_t most_in_flight) {
  CUcontext context;
  CU(cuCtxGetCurrent, &context);
  std::vector<Tickets> tickets(workers.size());
  std::vector<std::vector<double>> times(requests.size());
  for (size_t i = 0; i < requests.size(); i++) times[i].reserve(requests[i].size());
  std::atomic<size_t> admitted = 0;
  std::atomic<bool> out_of_memory = false;
  double start = 0;

  auto admit = [&] {
    if (size_t i = admitted++; i < requests.size()) tickets[i % workers.size()].give();
  };
  auto work = [&](size_t first) {
    Worker<Allocator>& worker = workers[first];
    CU(cuCtxSetCurrent, context);
    worker.allocator.enter_thread();
    for (size_t i = first; i < requests.size(); i += workers.size()) {
      tickets[first].take();
      if (i == warm_up) start = now();
      try {
        if (!out_of_memory) worker.serve(requests[i], times[i]);
      } catch (const OutOfMemory&) {
        out_of_memory = true;
        worker.free_all();
      }
      admit();
    }
  };

  std::vector<std::thread> threads;
  for (size_t first = 0; first < workers.size(); first++) {
    threads.emplace_back([&work, first] {
      try {
        work(first);
      } catch (const std::exception& error) {
        std::cerr << error.what() << std::endl;
        std::_Exit(1);  // the other threads would wait for ever
      }
    });
  }
  for (size_t i = 0; i < most_in_flight; i++) admit();
  for (std::thread& thread : threads) thread.join();

  Answer answer;
  answer.elapsed = now() - start;
  answer.out_of_memory = out_of_memory;
  for (size_t i = warm_up; i < times.size(); i++)
    answer.nanoseconds.insert(answer.nanoseconds.end(), times[i].begin(), times[i].end());
  return answer;
}

// workers serves requests on many threads, and leaves the allocator with nothing reserved.
template <class Allocator>
Answer workers(Allocator allocator) {
  size_t count = read_number(), most_in_flight = read_number();
  size_t input_bytes = read_number(), reply_bytes = read_number(), warm_up = read_number();
  std::string ptx = read_text();
  std::vector<std::vector<Op>> requests(read_number());
  for (std::vector<Op>& request : requests) request = read_ops();
  std::vector<CUstream> streams = lasting_streams(count);
  allocator.set_limit(0);

  CUmodule module;
  CUfunction layer;
  void* pinned;
  CU(cuModuleLoadData, &module, ptx.c_str());
  CU(cuModuleGetFunction, &layer, module, "layer");
  CU(cuMemHostAlloc, &pinned, count * (input_bytes + reply_bytes), 0);

  LiveBytes live;
  std::vector<Worker<Allocator>> all;
  for (size_t i = 0; i < count; i++) {
    uint8_t mark = 1 + i, *input = static_cast<uint8_t*>(pinned) + i * (input_bytes + reply_bytes);
    std::memset(input, mark, input_bytes);
    all.push_back({allocator, streams[i], layer, live, mark, input, input + input_bytes, reply_bytes});
  }
  Answer answer = dispatch(all, requests, warm_up, most_in_flight);
  synchronize(streams);
  answer.peak_live = live.peak;
  answer.peak_reserved = allocator.peak_reserved();
  allocator.reset();
  CU(cuMemFreeHost, pinned);
  CU(cuModuleUnload, module);
  return answer;
}
