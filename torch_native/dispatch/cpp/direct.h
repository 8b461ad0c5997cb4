// A call that comes from Python. It lets go of the GIL while it launches, as torch's functions do.

#pragma once

#include <ATen/record_function.h>

#include "node.h"

namespace torch_native {

inline Object call_reference(Entry& entry, const Decision& decision, PyObject* args, PyObject* kwargs) {
  PyObject* keywords = PyDict_GET_SIZE(kwargs) ? kwargs : nullptr;  // torch searches an empty dict too
  Object result(PyObject_Call(entry.reference, args, keywords));
  entry.object_if_strict(decision);
  return result;
}

inline Object replay_for_python(const Entry& entry, const Record& record, const Call& call) {
  at::RecordFunction profiled(at::RecordScope::FUNCTION);
  if (entry.event && profiled.isActive()) profiled.before(*entry.event);
  SharedObject owner = record.decision->node && call.keyed ? shared(call.keyed) : nullptr;
  Tensors results;
  {
    WithoutGil no_gil;  // a launch waits if the GPU's queue is full
    results = replay(record, call, entry.bumps_versions, std::move(owner));
  }
  if (results.size() == 1 && !entry.returns_list) return to_python(results[0]);
  return call_python(entry.result_type, at::TensorList(results));
}

inline Object call_from_python(Entry& entry, PyObject* args, PyObject* kwargs) {
  Call call(&entry);
  call.add(args);
  PyObject* name;
  PyObject* value;
  for (Py_ssize_t at = 0; PyDict_Next(kwargs, &at, &name, &value);) {
    call.add(name);
    call.add(value);
  }
  Object reply;
  RecordPointer record = entry.record_for(call, [&] {
    reply = entry.decide(call, args, kwargs);
    return entry.answer_in(reply);
  });
  if (!record) return reply;
  const Decision& decision = *record->decision;
  if (decision.is_detour) return call_python(entry.detour, args, kwargs);
  decision.count();
  return decision.refusal ? call_reference(entry, decision, args, kwargs) : replay_for_python(entry, *record, call);
}

}  // namespace torch_native
