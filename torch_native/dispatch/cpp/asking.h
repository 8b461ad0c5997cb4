// For a call that comes from torch's C++: how it asks Python, and how Python's exception gets back.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "entry.h"

namespace torch_native {

// If the reply is no record, Python has served the call, and that fills in `results`.
inline Answer answer_or_results(const Entry& entry, Object reply, Tensors& results) {
  Answer answer = entry.answer_in(reply);
  if (answer.record) return answer;
  if (!PyTuple_Check(static_cast<PyObject*>(reply))) reply = Object(PyTuple_Pack(1, static_cast<PyObject*>(reply)));
  for (Py_ssize_t at = 0; at < PyTuple_Size(reply); ++at) {
    PyObject* result = PyTuple_GetItem(reply, at);
    TORCH_CHECK_TYPE(result == Py_None || PyObject_IsInstance(result, setup.tensor_type), "expected a tensor");
    results.push_back(result == Py_None ? at::Tensor() : tensor_in(result));
  }
  return answer;
}

inline thread_local const RaisedInPython* pending_exception = nullptr;

// Throws it in the form that torch hands back to Python. `native.py` has the op, which calls `raise_pending`.
inline void throw_through_torch(const RaisedInPython& exception) {
  pending_exception = &exception;
  torch::jit::Stack stack;
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torch_native_internal::raise_pending", "");
  op.callBoxedForDispatchKey(DispatchKey::CPU, stack);
}

}  // namespace torch_native
