// What Python sets once, and the small helpers that every part of the extension uses.

#pragma once

#include "cuda.h"
#include "python.h"

namespace torch_native {

using Address = uintptr_t;
using Tensors = c10::SmallVector<at::Tensor, 4>;

struct Setup {
  std::vector<Address> cuda_functions;
  PyObject* recover;       // (status, device), after a launch has failed: it raises, or the launch is tried again
  PyObject* open_stream;   // the interpreter's: (inputs, outputs, scratch)
  PyObject* close_stream;  // which raises a kernel's fault
  Address interpreter_launch;
  std::vector<std::string> lenient;  // the values of TORCH_NATIVE_STRICT that mean off
  size_t record_bytes;               // the most that records and rules may take
  size_t copied_snapshot_bytes;
  PyObject* tensor_type;
  PyObject* parameter_type;
  PyObject* keyed_type;
};

inline void read(PyObject* object, Setup& setup) {
  read_field(object, "cuda_functions", setup.cuda_functions);
  read_field(object, "recover", setup.recover);
  read_field(object, "open_stream", setup.open_stream);
  read_field(object, "close_stream", setup.close_stream);
  read_field(object, "interpreter_launch", setup.interpreter_launch);
  read_field(object, "lenient", setup.lenient);
  read_field(object, "record_bytes", setup.record_bytes);
  read_field(object, "copied_snapshot_bytes", setup.copied_snapshot_bytes);
  read_field(object, "tensor_type", setup.tensor_type);
  read_field(object, "parameter_type", setup.parameter_type);
  read_field(object, "keyed_type", setup.keyed_type);
}

// It is never freed, like all else that a thread could still be using at exit.
inline Setup& setup = *new Setup;

inline bool is_strict() {
  const char* value = std::getenv("TORCH_NATIVE_STRICT");
  auto matches = [&](const std::string& off) { return strcasecmp(value, off.c_str()) == 0; };
  return value && std::none_of(setup.lenient.begin(), setup.lenient.end(), matches);
}

inline bool has_type(PyObject* object, PyObject* type) { return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type; }
inline bool is_parameter(PyObject* object) { return has_type(object, setup.parameter_type); }
inline bool is_plain_tensor(PyObject* object) { return has_type(object, setup.tensor_type) || is_parameter(object); }

// That of a `Keyed` object.
inline int64_t serial_of(PyObject* object) {
  static PyObject* name = PyUnicode_InternFromString("serial");
  return from_python<int64_t>(Object(PyObject_GetAttr(object, name)));
}

// Unlike data_ptr(), this leaves a copy-on-write tensor as it is, and tells where an empty one would start.
inline Address address_of(const at::Tensor& tensor) {
  const auto& self = *tensor.unsafeGetTensorImpl();
  return Address(self.unsafe_storage().data()) + self.storage_offset() * self.dtype().itemsize();
}

}  // namespace torch_native
