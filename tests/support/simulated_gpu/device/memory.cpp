// Each device's memory, which is counted as PyTorch's caching allocator counts it, and pinned memory.
// The rules are from the comments at the top of c10/cuda/CUDACachingAllocator.cpp.
#include <pthread.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "device.h"

namespace simulated {
namespace {

constexpr size_t kBlockBytes = 512;  // kMinBlockSize in c10/core/AllocatorConfig.h
constexpr size_t kMostWaste = 2;     // blocks are not split here, so a much larger one is not reused
constexpr int kSpoiledByte = 0xff;   // a NaN in every floating-point type

// In the order in which Python's `memory.Counts` reads them.
struct Counts {
  int64_t allocated = 0;  // by live tensors
  int64_t reserved = 0;   // also what is cached, or idle in a graph's pool
  int64_t peak_allocated = 0;
  int64_t peak_reserved = 0;
  int64_t ever_allocated = 0;
  int64_t cached = 0;
  int64_t total = 0;
};

struct Block {
  size_t bytes;
  DeviceIndex device;
  int64_t pool;
};

struct Pool {
  int graphs = 0;
  std::multimap<size_t, void*> idle_blocks;
};

struct Heap {
  std::mutex mutex;
  Counts counts[kDevices];
  std::unordered_map<void*, Block> blocks;
  std::map<int64_t, Pool> pools;
  std::set<void*> blocks_of_capture;
  std::set<const void*> pinned;
};
Heap& heap = *new Heap;  // never destroyed, since tensors are freed until the process ends

size_t whole_blocks(size_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes; }

// Rule: freed memory stays reserved for later tensors. The cache does not fragment here.
void move_to_cache(void* address) {
  Block block = heap.blocks.extract(address).mapped();
  heap.counts[block.device].cached += block.bytes;
  std::free(address);
}

void* take_idle_block(Pool& pool, size_t bytes) {
  auto smallest = pool.idle_blocks.lower_bound(bytes);
  if (smallest == pool.idle_blocks.end() || smallest->first > kMostWaste * bytes) return nullptr;
  return pool.idle_blocks.extract(smallest).mapped();
}

// Rule: a capture allocates from a private pool, and so cannot use the cache.
// (Note [Interaction with CUDA graph capture])
void* new_block(Block block) {
  Counts& counts = heap.counts[block.device];
  int64_t bytes = block.bytes;
  int64_t from_cache = block.pool == kNoPool ? std::min(counts.cached, bytes) : 0;
  TORCH_CHECK_WITH(
      OutOfMemoryError, counts.reserved + bytes - from_cache <= counts.total,
      "CUDA out of memory. Tried to allocate ", bytes / 1024, " KiB. GPU ", int(block.device),
      " has a total capacity of ", counts.total / 1024, " KiB of which ",
      (counts.total - counts.reserved) / 1024, " KiB is free.");
  counts.cached -= from_cache;
  counts.reserved += bytes - from_cache;
  counts.peak_reserved = std::max(counts.peak_reserved, counts.reserved);
  void* address = std::aligned_alloc(kBlockBytes, bytes);
  heap.blocks[address] = block;
  return address;
}

// Rule: a pool keeps its high-water mark from other work for as long as one of its graphs lives.
// (Note [Interaction with CUDA graph capture])
void free_block(void* address) {
  if (!address) return;
  std::lock_guard lock(heap.mutex);
  Block block = heap.blocks.at(address);
  heap.counts[block.device].allocated -= block.bytes;
  if (block.pool != kNoPool && heap.pools[block.pool].graphs > 0) {
    heap.pools[block.pool].idle_blocks.emplace(block.bytes, address);
  } else {
    move_to_cache(address);
  }
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    start_driver();
    DeviceIndex device = current_device();
    void* address = bytes ? take_block({whole_blocks(bytes), device, capture_pool(device)}) : nullptr;
    return {address, address, free_block, {at::kCUDA, device}};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static void* take_block(Block wanted) {
    std::lock_guard lock(heap.mutex);
    bool in_pool = wanted.pool != kNoPool;
    void* address = in_pool ? take_idle_block(heap.pools[wanted.pool], wanted.bytes) : nullptr;
    if (!address) address = new_block(wanted);
    if (in_pool) heap.blocks_of_capture.insert(address);
    Counts& counts = heap.counts[wanted.device];
    counts.allocated += heap.blocks[address].bytes;
    counts.ever_allocated += heap.blocks[address].bytes;
    counts.peak_allocated = std::max(counts.peak_allocated, counts.allocated);
    return address;
  }
};

void free_pinned(void* address) {
  std::lock_guard lock(heap.mutex);
  heap.pinned.erase(address);
  std::free(address);
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    start_driver();
    std::lock_guard lock(heap.mutex);
    void* address = std::aligned_alloc(kBlockBytes, whole_blocks(std::max<size_t>(bytes, 1)));
    heap.pinned.insert(address);
    return {address, address, free_pinned, {at::kCPU}};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

void register_allocators() {
  c10::SetAllocator(at::kCUDA, device_allocator());
  // A forked process frees tensors too, so no other thread may hold the mutex at the fork.
  auto unlock = [] { heap.mutex.unlock(); };
  pthread_atfork([] { heap.mutex.lock(); }, unlock, unlock);
}

bool is_pinned(const void* address) {
  std::lock_guard lock(heap.mutex);
  return heap.pinned.contains(address);
}

void retain_pool(int64_t pool) {
  std::lock_guard lock(heap.mutex);
  heap.pools[pool].graphs++;
}

void release_pool(int64_t number) {
  std::lock_guard lock(heap.mutex);
  Pool& pool = heap.pools[number];
  if (--pool.graphs > 0) return;
  for (auto& [bytes, address] : std::exchange(pool.idle_blocks, {})) move_to_cache(address);
}

void spoil_blocks_of_capture() {
  std::lock_guard lock(heap.mutex);
  for (void* address : std::exchange(heap.blocks_of_capture, {})) {
    std::memset(address, kSpoiledByte, heap.blocks.at(address).bytes);
  }
}

extern "C" {
Counts* memory_counts(int device) { return &heap.counts[device]; }

void empty_cache() {
  std::lock_guard lock(heap.mutex);
  for (Counts& counts : heap.counts) counts.reserved -= std::exchange(counts.cached, 0);
}
}

}  // namespace simulated
