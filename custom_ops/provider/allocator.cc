#include "allocator.h"

#include <algorithm>

#include "error.h"

namespace onnxopt {

using namespace cuda;

namespace {

constexpr size_t kSmallBytes = size_t{1} << 16;
constexpr size_t kSpareBytes = size_t{1} << 20;
constexpr size_t kMaxIdleBlocks = 256;

}  // namespace

BlockCache::~BlockCache() {
  if (!idle_.empty()) clean_up(gpu_, [&] { free_all_idle(); });
}

CUdeviceptr BlockCache::allocate(size_t bytes) {
  const std::lock_guard lock(mutex_);
  Block block = take_idle(bytes);
  if (block.address == 0) block = make_block(bytes);
  used_bytes_ += block.bytes;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return block.address;
}

void BlockCache::release(CUdeviceptr address) {
  const std::lock_guard lock(mutex_);
  const size_t bytes = sizes_.at(address);
  idle_.push_back({address, bytes});
  used_bytes_ -= bytes;
  idle_bytes_ += bytes;
  if (!keeps_ || idle_.size() > kMaxIdleBlocks) {
    const GpuScope scope(gpu_);
    free_oldest();
  }
}

void BlockCache::trim() {
  const std::lock_guard lock(mutex_);
  const GpuScope scope(gpu_);
  free_all_idle();
}

// Takes the smallest block that fits and is not more than half wasted. Among equals it takes the
// lowest address, so that a run gets the blocks of the run before, and its graph needs no update.
BlockCache::Block BlockCache::take_idle(size_t bytes) {
  auto best = idle_.end();
  for (auto block = idle_.begin(); block != idle_.end(); ++block) {
    if (block->bytes < bytes || block->bytes / 2 > std::max(bytes, kSmallBytes)) continue;
    if (best == idle_.end() ||
        std::pair(block->bytes, block->address) < std::pair(best->bytes, best->address)) {
      best = block;
    }
  }
  if (best == idle_.end()) return {0, 0};
  const Block block = *best;
  idle_.erase(best);
  idle_bytes_ -= block.bytes;
  return block;
}

BlockCache::Block BlockCache::make_block(size_t bytes) {
  const GpuScope scope(gpu_);
  // The cache holds at most about twice what was ever in use at once.
  const size_t limit = 2 * std::max(peak_bytes_, used_bytes_ + bytes) + kSpareBytes;
  while (!idle_.empty() && used_bytes_ + idle_bytes_ + bytes > limit) free_oldest();

  CUdeviceptr address = 0;
  if (driver().MemAlloc.unchecked(&address, bytes) != CUDA_SUCCESS) {
    free_all_idle();
    driver().MemAlloc(&address, bytes);
  }
  sizes_[address] = bytes;
  return {address, bytes};
}

void BlockCache::free_oldest() {
  const Block block = idle_.front();
  idle_.erase(idle_.begin());
  idle_bytes_ -= block.bytes;
  sizes_.erase(block.address);
  // For memory from cuMemAlloc this waits for the device, so no kernel is left without its block.
  driver().MemFree.unchecked(block.address);
}

void BlockCache::free_all_idle() {
  while (!idle_.empty()) free_oldest();
}

Allocator::Allocator(std::shared_ptr<BlockCache> cache, const ort::OrtMemoryInfo* info)
    : OrtAllocator{}, cache(std::move(cache)), info(info) {
  version = ort::kApiVersion;
  Info = [](const OrtAllocator* self) { return static_cast<const Allocator*>(self)->info; };
  Alloc = [](OrtAllocator* self, size_t bytes) noexcept -> void* {
    if (bytes == 0) return nullptr;
    try {
      return reinterpret_cast<void*>(static_cast<Allocator*>(self)->cache->allocate(bytes));
    } catch (const std::exception&) {
      return nullptr;  // Tensor reports it
    }
  };
  Free = [](OrtAllocator* self, void* pointer) noexcept {
    if (pointer == nullptr) return;
    try {
      static_cast<Allocator*>(self)->cache->release(address_of(pointer));
    } catch (const std::exception&) {
      // The driver has shut down, and the block is gone.
    }
  };
}

}  // namespace onnxopt
