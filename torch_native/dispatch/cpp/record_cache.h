// Every record of the process. When they outgrow their bytes, all are dropped; Python still has the latest plans.

#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "records.h"

namespace torch_native {

class RecordCache {
 public:
  std::mutex mutex;                     // the extension's other short waits share it, so that a fork takes one lock
  std::atomic<int64_t> generation = 0;  // rises when `forget` outdates the decisions that are under way

  RecordPointer find(const Key& key) {
    std::lock_guard lock(mutex);
    auto found = records_.find(c10::IntArrayRef(key));
    return found == records_.end() ? nullptr : found->second;
  }

  void keep(c10::IntArrayRef key, const RecordPointer& record, int64_t decided_in) {
    size_t size = sizeof(*records_.begin()) + key.size() * sizeof(int64_t) + record->bytes();
    std::lock_guard lock(mutex);
    if (bytes_ + size > setup->record_bytes) clear();
    if (decided_in != generation) return;
    auto [place, is_new] = records_.insert_or_assign(key.vec(), record);
    if (is_new) bytes_ += size;
  }

  void forget() {
    std::lock_guard lock(mutex);
    clear();
    ++generation;
  }

  size_t bytes() {
    std::lock_guard lock(mutex);
    return bytes_;
  }

 private:
  struct ByWords {  // looks a key up without copying it
    using is_transparent = void;
    size_t operator()(c10::IntArrayRef key) const { return hash_of(key); }
    bool operator()(c10::IntArrayRef a, c10::IntArrayRef b) const { return a == b; }
  };
  std::unordered_map<std::vector<int64_t>, RecordPointer, ByWords, ByWords> records_;
  size_t bytes_ = 0;

  void clear() {
    records_.clear();
    bytes_ = 0;
  }
};

inline RecordCache& records = *new RecordCache;

}  // namespace torch_native
