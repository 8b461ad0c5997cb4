// A rule gives the record of any call of a family whose sizes pass its guards. Python makes it, in `rules.py`.

#pragma once

#include "records.h"
#include "steps.h"

namespace torch_native {

// A number in a record's words that depends on the sizes.
struct Patch {
  uint32_t offset;
  uint16_t bytes;
  uint16_t source;  // a register
};

struct Rule {
  std::vector<Step> steps;
  std::vector<Patch> patches;
  RecordPointer example;

  size_t bytes() const { return sizeof(Rule) + sizeof(Step) * steps.size() + sizeof(Patch) * patches.size(); }
};

inline void read(PyObject* object, Rule& rule) {
  read_packed_field(object, "steps", rule.steps);
  read_packed_field(object, "patches", rule.patches);
}

// Those of one family, in the order of a dictionary. So neighbours start with the same steps, which run only once.
class Rules {
 public:
  // Only if it gives its own example back, from that one's sizes. Says whether it did.
  bool add(Rule rule, c10::IntArrayRef sizes) {
    registers_.resize(std::max(registers_.size(), 1 + sizes.size() + rule.steps.size()));
    std::copy(sizes.begin(), sizes.end(), registers_.begin() + 1);
    bool holds = run(rule, 0, sizes.size()) == rule.steps.size();
    RecordPointer again = holds ? patched(rule) : nullptr;
    if (!again || again->words != rule.example->words) return false;

    auto place = rules_.begin();
    while (place != rules_.end() && place->rule.steps < rule.steps) ++place;
    place = rules_.insert(place, {std::move(rule), 0});
    if (place != rules_.begin()) place->shared_steps = shared_steps(place[-1].rule, place->rule);
    if (place + 1 != rules_.end()) place[1].shared_steps = shared_steps(place->rule, place[1].rule);
    return true;
  }

  // Null if none holds.
  RecordPointer apply(c10::IntArrayRef sizes) {
    if (rules_.empty()) return nullptr;
    std::copy(sizes.begin(), sizes.end(), registers_.begin() + 1);
    size_t passed = 0;
    for (const auto& [rule, shared_steps] : rules_) {
      if (shared_steps > passed) continue;  // it has the step that failed
      passed = run(rule, shared_steps, sizes.size());
      if (passed == rule.steps.size()) return patched(rule);
    }
    return nullptr;
  }

 private:
  struct Listed {
    Rule rule;
    size_t shared_steps;  // with the one before
  };
  std::vector<Listed> rules_;
  std::vector<int64_t> registers_;  // the constant, the sizes, and each step's result

  static size_t shared_steps(const Rule& a, const Rule& b) {
    return std::mismatch(a.steps.begin(), a.steps.end(), b.steps.begin(), b.steps.end()).first - a.steps.begin();
  }

  // Returns the number of the step that failed, or the count of all.
  size_t run(const Rule& rule, size_t first, size_t size_count) {
    int64_t* registers = registers_.data();
    int64_t* results = registers + 1 + size_count;
    const Step* steps = rule.steps.data();
    size_t count = rule.steps.size();
    size_t at = first;
    while (at < count && steps[at].evaluate(registers, results[at])) ++at;
    return at;
  }

  // Null if a number does not fit its place.
  RecordPointer patched(const Rule& rule) const {
    auto record = std::make_shared<Record>(*rule.example);
    auto* bytes = reinterpret_cast<char*>(record->words.data());
    for (const auto& patch : rule.patches) {
      int64_t value = registers_[patch.source];
      if (patch.bytes == sizeof(int64_t)) {
        std::memcpy(bytes + patch.offset, &value, sizeof(int64_t));
      } else if (INT32_MIN <= value && value <= UINT32_MAX) {
        std::memcpy(bytes + patch.offset, &value, sizeof(int32_t));
      } else {
        return nullptr;
      }
    }
    return record;
  }
};

}  // namespace torch_native
