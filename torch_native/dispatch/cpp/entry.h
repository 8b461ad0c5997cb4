// One way into an op: its public function, its registered op, or an ATen overload.
//
// No lock is held while Python runs. A direct call lets go of the GIL while it launches, as torch's functions do.

#pragma once

#include "patience.h"

namespace torch_native {

// `Entry` in `replay.py` describes the fields.
struct Entry {
  py::object on_miss;
  py::object reference;
  py::object detour;
  py::object result_type;
  py::object on_strict;
  std::optional<std::string> event;
  bool bumps_versions;
  bool returns_list;
  std::shared_ptr<Patience> patience;

  // The call's record. If there is none, `ask` has Python decide, and that may serve the call and return null.
  template <class Ask>
  RecordPointer record_for(const Call& call, Ask ask) {
    RecordPointer record = call.has_key ? records.find(call.key) : nullptr;
    if (record && !record->has_overlap(call)) return record;
    if (!record && patience && patience->waits(call)) return patience->refusal;
    int64_t generation = records.generation;
    record = ask();
    if (record && record->is_kept && call.has_key) records.keep(call.key, record, generation);
    return record;
  }

  // Torch has had its say first, so that an invalid call gets torch's error.
  void object_if_strict(const Record& record) {
    if (record.refusal->empty() || !is_strict()) return;
    py::gil_scoped_acquire gil;
    on_strict(*record.refusal);
  }

  py::object call_from_python(py::handle args, py::handle kwargs) {
    Call call(this);
    call.add(args.ptr());
    for (auto [name, value] : py::reinterpret_borrow<py::dict>(kwargs)) {
      call.add(name.ptr());
      call.add(value.ptr());
    }
    py::object answer;
    RecordPointer record = record_for(call, [&]() -> RecordPointer {
      answer = on_miss(args, kwargs, call.has_key);
      return py::isinstance<Record>(answer) ? answer.cast<RecordPointer>() : nullptr;
    });
    if (!record) return answer;
    if (record->is_detour) return detour(args, kwargs);
    record->count();
    return record->refusal ? call_reference(*record, args, kwargs) : replay(*record, call);
  }

 private:
  py::object call_reference(const Record& record, py::handle args, py::handle kwargs) {
    PyObject* keywords = PyDict_GET_SIZE(kwargs.ptr()) ? kwargs.ptr() : nullptr;  // torch searches an empty dict too
    auto result = py::reinterpret_steal<py::object>(PyObject_Call(reference.ptr(), args.ptr(), keywords));
    if (!result) throw py::error_already_set();
    object_if_strict(record);
    return result;
  }

  py::object replay(const Record& record, const Call& call) {
    at::RecordFunction profiled(at::RecordScope::FUNCTION);
    if (event && profiled.isActive()) profiled.before(*event);
    Tensors results;
    {
      py::gil_scoped_release no_gil;  // a launch waits if the GPU's queue is full
      results = record.replay(call, bumps_versions);
    }
    if (results.size() == 1 && !returns_list) return py::cast(std::move(results[0]));
    return result_type(at::TensorList(results).vec());
  }
};

// `entry.call(args, kwargs)`. It is a bare CPython function, which skips pybind11's dispatch.
inline PyObject* call_entry(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(arguments[0]) && PyDict_Check(arguments[1]), "expected args and kwargs");
  auto& entry = *static_cast<Entry*>(PyCapsule_GetPointer(capsule, nullptr));
  return entry.call_from_python(arguments[0], arguments[1]).release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace torch_native
