// What the extension takes from those headers of torch's that it does not include, since each takes 10 s to parse.
// If a function here changes, the extension does not load, and calls are made from Python.

#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/MemoryFormat.h>

TORCH_PYTHON_API PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace torch {
TORCH_PYTHON_API void translate_exception_to_python(const std::exception_ptr& error);
}

namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}

namespace torch_native {

// A Python tensor has the C++ one as its first member. `set_up` checks that.
inline const at::Tensor& tensor_in(PyObject* object) { return *reinterpret_cast<const at::Tensor*>(object + 1); }

}  // namespace torch_native
