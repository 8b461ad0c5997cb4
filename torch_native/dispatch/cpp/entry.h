// One way into an op: its public function, its registered op, an ATen overload, or a node of autograd's.
//
// No lock is held while Python runs.

#pragma once

#include "patience.h"

namespace torch_native {

// `_EntryFields` in `replay.py` describes the fields.
struct Entry {
  PyObject* on_miss;
  PyObject* answer_type;
  PyObject* reference;
  PyObject* detour;
  PyObject* result_type;
  PyObject* on_strict;
  std::optional<std::string> event;
  bool bumps_versions;
  bool returns_list;
  std::unique_ptr<Patience> patience;

  // The call's record. If there is none, `ask` has Python decide, and that may serve the call and leave it null.
  template <class Ask>
  RecordPointer record_for(const Call& call, Ask ask) {
    RecordPointer record = call.has_key ? records.find(call) : nullptr;
    if (record && !record->has_overlap(call)) return record;
    if (RecordPointer refusal = !record && patience ? patience->refusal_for(call) : nullptr) return refusal;
    int64_t generation = records.generation;
    Answer answer = ask();
    bool is_kept = answer.record && answer.record->decision->is_kept && call.has_key;
    record = answer.record;
    if (record && record->decision->is_put_off && patience) patience->pause(call, record);
    if (is_kept) records.keep(call, std::move(answer), generation);
    return record;
  }

  Object decide(const Call& call, PyObject* args, PyObject* kwargs) {
    if (!call.has_key) return call_python(on_miss, args, kwargs);
    History history = records.history_of(call);
    return call_python(on_miss, args, kwargs, c10::IntArrayRef(call.sizes), history.decided, history.traced,
                       history.derived);
  }

  Answer answer_in(PyObject* reply) const {
    Answer answer;
    if (has_type(reply, answer_type)) {
      read(reply, answer.record);
      read_field(reply, "rule", answer.rule);
      read_field(reply, "is_traced", answer.is_traced);
    }
    return answer;
  }

  // Torch has had its say first, so that an invalid call gets torch's error.
  void object_if_strict(const Decision& decision) {
    if (decision.refusal->empty() || !is_strict()) return;
    in_python([&] { call_python(on_strict, std::string_view(*decision.refusal)); });
  }
};

inline void read(PyObject* object, Entry& entry) {
  read_field(object, "on_miss", entry.on_miss);
  read_field(object, "answer_type", entry.answer_type);
  read_field(object, "reference", entry.reference);
  read_field(object, "detour", entry.detour);
  read_field(object, "result_type", entry.result_type);
  read_field(object, "on_strict", entry.on_strict);
  read_field(object, "event", entry.event);
  read_field(object, "bumps_versions", entry.bumps_versions);
  read_field(object, "returns_list", entry.returns_list);
  read_field(object, "patience", entry.patience);
}

}  // namespace torch_native
