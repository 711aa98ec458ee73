// Threads and memory for the CPU kernels.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "tensor.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace pyccr {

// Elements in one task: small enough to stay in cache. Fixed, so that sums do not depend on the thread count.
constexpr int64_t kTaskElements = 16384;

// All threads or one: OpenMP rebuilds the pool that it shares with torch when the team's size changes.
inline int select_thread_count(LaunchOptions options, int64_t element_count) {
  return element_count >= 2 * kTaskElements ? options.thread_count : 1;
}

template <class Body>
void parallel_for(int64_t tasks, int thread_count, Body body) {
  if (thread_count == 1 || tasks == 1) {  // never enters OpenMP, which hangs in a forked DataLoader worker
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
#pragma omp parallel for num_threads(thread_count) schedule(static)
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

// Runs body(item, task) for each of the item.count_tasks() tasks of every item, in one parallel region.
template <class Item, class Body>
void parallel_for_items(const std::vector<Item>& items, int thread_count, Body body) {
  std::vector<int64_t> starts{0};
  for (const Item& item : items) starts.push_back(starts.back() + item.count_tasks());
  parallel_for(starts.back(), thread_count, [&](int64_t task) {
    const size_t index = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
    body(items[index], task - starts[index]);
  });
}

// A workspace that grows on demand. Declare it thread_local.
class ScratchBuffer {
 public:
  template <class T>
  T* reserve(int64_t count) {
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > capacity_) {
      lines_.reset(new Line[lines]);
      capacity_ = lines;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

// Writing a large, fresh output is bound by page faults. Huge pages take 512 times fewer.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t element_count,
                              [[maybe_unused]] DType dtype) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPageBytes = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), begin = round_up(address, kPageBytes);
  const uintptr_t end = (address + element_count * get_element_size(dtype)) / kPageBytes * kPageBytes;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

inline void advise_huge_pages(const OptionalTensor& output) {
  if (output) advise_huge_pages(output->data, output->numel, output->dtype);
}

}  // namespace pyccr
