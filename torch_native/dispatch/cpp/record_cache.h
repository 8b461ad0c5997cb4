// Every record and rule of the process. When they outgrow their bytes, the records are dropped, or else both.

#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "rules.h"

namespace torch_native {

struct ByWords {  // looks a key up without copying it
  using is_transparent = void;
  size_t operator()(c10::IntArrayRef words) const { return hash_of(words); }
  bool operator()(c10::IntArrayRef a, c10::IntArrayRef b) const { return a == b; }
};

template <class Value>
using WordMap = std::unordered_map<std::vector<int64_t>, Value, ByWords, ByWords>;

// What Python says about a call. If there is no record, it has served the call itself.
struct Answer {
  RecordPointer record;
  std::optional<Rule> rule;
  bool is_traced = false;
};

// What has been seen of a family. Python goes by it when it weighs the cost of a further rule.
struct History {
  int64_t decided = 0;  // the calls that Python has made a record for
  int64_t traced = 0;   // those of them that it has traced for a rule
  int64_t derived = 0;  // the calls that a rule has made a record for
};

class RecordCache {
 public:
  std::mutex mutex;                     // the extension's other short waits share it, so that a fork takes one lock
  std::atomic<int64_t> generation = 0;  // rises when `forget` outdates the decisions that are under way

  RecordPointer find(const Call& call) {
    std::lock_guard lock(mutex);
    auto found = families_.find(c10::IntArrayRef(call.family));
    if (found == families_.end()) return nullptr;
    Family& family = found->second;
    auto seen = family.records.find(c10::IntArrayRef(call.sizes));
    if (seen != family.records.end()) return seen->second;

    RecordPointer record = family.rules.apply(call.sizes);
    if (record) {
      ++family.history.derived;
      remember(family, call, record);
    }
    return record;
  }

  History history_of(const Call& call) {
    std::lock_guard lock(mutex);
    auto found = families_.find(c10::IntArrayRef(call.family));
    return found == families_.end() ? History() : found->second.history;
  }

  void keep(const Call& call, Answer answer, int64_t decided_in) {
    auto& [record, rule, is_traced] = answer;
    std::lock_guard lock(mutex);
    if (decided_in != generation) return;
    if (2 * lasting_bytes_ > setup.record_bytes) clear();
    auto [place, is_new] = families_.try_emplace({call.family.begin(), call.family.end()});
    Family& family = place->second;
    if (is_new) lasting_bytes_ += sizeof(*place) + sizeof(int64_t) * call.family.size();
    ++family.history.decided;
    family.history.traced += is_traced;
    if (rule) {
      size_t size = rule->bytes() + bytes_of(call, *record) + record->decision->bytes();
      rule->example = record;
      if (family.rules.add(std::move(*rule), call.sizes)) lasting_bytes_ += size;
    }
    record_bytes_ += record->decision->bytes();
    remember(family, call, record);
  }

  void forget() {
    std::lock_guard lock(mutex);
    clear();
    ++generation;
  }

  // Rules stay, so every shape is new again.
  void forget_shapes() {
    std::lock_guard lock(mutex);
    drop_records();
  }

  size_t bytes() {
    std::lock_guard lock(mutex);
    return lasting_bytes_ + record_bytes_;
  }

 private:
  struct Family {
    WordMap<RecordPointer> records;  // by their sizes
    Rules rules;
    History history;
  };
  WordMap<Family> families_;
  size_t lasting_bytes_ = 0;  // of the families and their rules
  size_t record_bytes_ = 0;

  static size_t bytes_of(const Call& call, const Record& record) {
    constexpr size_t overhead = 192;  // of a node in the map, and of four allocations
    return overhead + sizeof(int64_t) * (call.sizes.size() + record.words.size());
  }

  void remember(Family& family, const Call& call, const RecordPointer& record) {
    size_t size = bytes_of(call, *record);
    if (lasting_bytes_ + record_bytes_ + size > setup.record_bytes) drop_records();
    auto [place, is_new] = family.records.insert_or_assign({call.sizes.begin(), call.sizes.end()}, record);
    if (is_new) record_bytes_ += size;
  }

  void drop_records() {
    for (auto& [key, family] : families_) family.records.clear();
    record_bytes_ = 0;
  }

  void clear() {
    families_.clear();
    lasting_bytes_ = 0;
    record_bytes_ = 0;
  }
};

inline RecordCache& records = *new RecordCache;

}  // namespace torch_native
