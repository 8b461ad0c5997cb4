// For an op whose bits are torch's. Most of its families need only a few rules, which are made at once. In any other,
// a call that no rule covers is left to torch until it has come so often that a plan pays. So is one whose kernel is
// being compiled. `host_tuning.py` has the numbers.

#pragma once

#include <array>
#include <chrono>

#include "record_cache.h"

namespace torch_native {

class Patience {
 public:
  static inline std::atomic<int> hurried = 0;  // while this is positive, every call is planned at once

  int64_t free_plans;
  size_t least_call_bytes;
  size_t plan_bytes;
  int64_t pause_milliseconds;
  RecordPointer refusal;  // for a call that has yet to earn a plan

  // Null if Python is to be asked.
  RecordPointer refusal_for(const Call& call) {
    if (hurried) return nullptr;
    RecordPointer found = refusal_while_paused(call);
    if (!found && records.history_of(call).decided >= free_plans && !has_earned_a_plan(call)) found = refusal;
    return found && !is_strict() && !is_captured(call) ? found : nullptr;
  }

  // The call's kernel is being compiled, so the next ones of its family get the same refusal.
  void pause(const Call& call, RecordPointer put_off) {
    size_t family = hash_of(call.family);
    std::lock_guard lock(records.mutex);
    auto end = Clock::now() + std::chrono::milliseconds(pause_milliseconds);
    pauses_[family % pauses_.size()] = {family, records.generation, end, std::move(put_off)};
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Pause {
    size_t family;  // its hash
    int64_t generation;
    Clock::time_point end;
    RecordPointer refusal;
  };
  std::array<Pause, 256> pauses_ = {};  // under `records.mutex`

  RecordPointer refusal_while_paused(const Call& call) {
    size_t family = hash_of(call.family);
    std::lock_guard lock(records.mutex);
    const Pause& found = pauses_[family % pauses_.size()];
    bool holds = found.family == family && found.generation == records.generation && Clock::now() < found.end;
    return holds ? found.refusal : nullptr;
  }

  struct Seen {
    size_t hash;
    size_t bytes;
  };
  std::array<Seen, 4096> seen_ = {};  // under `records.mutex`

  bool has_earned_a_plan(const Call& call) {
    size_t bytes = 0;
    for (const auto* tensor : call.tensors) bytes += tensor->nbytes();
    size_t hash = hash_of({int64_t(hash_of(call.family)), int64_t(hash_of(call.sizes)), records.generation});
    std::lock_guard lock(records.mutex);
    Seen& slot = seen_[hash % seen_.size()];
    if (slot.hash != hash) slot = {hash, 0};
    slot.bytes += std::max(bytes, least_call_bytes);
    return slot.bytes >= plan_bytes;
  }

  // A call in a CUDA graph is made once, and runs many times.
  static bool is_captured(const Call& call) {
    return !call.tensors.empty() && call.tensors[0]->is_cuda() && is_capturing(call.tensors[0]->get_device());
  }
};

inline void read(PyObject* object, std::unique_ptr<Patience>& patience) {
  if (object == Py_None) return;
  patience = std::make_unique<Patience>();
  read_field(object, "free_plans", patience->free_plans);
  read_field(object, "least_call_bytes", patience->least_call_bytes);
  read_field(object, "plan_bytes", patience->plan_bytes);
  read_field(object, "pause_milliseconds", patience->pause_milliseconds);
  read_field(object, "refusal", patience->refusal);
}

}  // namespace torch_native
