// For an op whose bits are torch's: planning a small call costs more than it saves, unless the call keeps recurring.
// The first few that repeat at all are planned, and after those only one that has come back many times.

#pragma once

#include <array>

#include "record_cache.h"

namespace torch_native {

class Patience {
 public:
  static inline std::atomic<int> hurried = 0;  // while this is positive, every call is planned at once
  const RecordPointer refusal;                 // for a call that waits

  Patience(size_t small_bytes, size_t free_plans, size_t repeats, RecordPointer refusal)
      : refusal(std::move(refusal)), small_bytes_(small_bytes), free_plans_(free_plans), repeats_(repeats) {}

  bool waits(const Call& call) {
    size_t bytes = 0;
    for (const auto* tensor : call.tensors) bytes += tensor->nbytes();
    if (bytes > small_bytes_ || hurried) return false;
    return !has_earned_a_plan(hash_of(call.key)) && !is_strict() && !is_captured(call);
  }

 private:
  struct Seen {
    size_t hash;
    size_t times;
  };
  size_t small_bytes_;
  size_t free_plans_;
  size_t repeats_;
  std::array<Seen, 4096> seen_ = {};  // this and the next two are under `records.mutex`
  size_t plans_ = 0;
  int64_t generation_ = 0;  // of the records that they are about

  bool has_earned_a_plan(size_t hash) {
    std::lock_guard lock(records.mutex);
    if (generation_ != records.generation) {
      generation_ = records.generation;
      seen_ = {};
      plans_ = 0;
    }
    Seen& slot = seen_[hash % seen_.size()];
    if (slot.hash != hash) slot = {hash, 0};
    ++slot.times;
    if (slot.times < (plans_ < free_plans_ ? 2 : repeats_)) return false;
    ++plans_;
    return true;
  }

  // A call in a CUDA graph is made once, and runs many times.
  static bool is_captured(const Call& call) {
    return !call.tensors.empty() && call.tensors[0]->is_cuda() && is_capturing(call.tensors[0]->get_device());
  }
};

}  // namespace torch_native
