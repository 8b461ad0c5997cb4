// What Python sets once, and the small helpers that every part of the extension uses.

#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>

namespace torch_native {

using Address = uintptr_t;
using Tensors = c10::SmallVector<at::Tensor, 4>;

struct Setup {
  py::object interpreter;            // (inputs, outputs, scratch, launch): calls `launch` with a stream
  std::vector<std::string> lenient;  // the values of TORCH_NATIVE_STRICT that mean off
  size_t record_bytes;               // the most that records may take
};

// It is never freed, like all else that a thread could still be using at exit.
inline Setup* setup = nullptr;

inline bool is_strict() {
  const char* value = std::getenv("TORCH_NATIVE_STRICT");
  auto matches = [&](const std::string& off) { return strcasecmp(value, off.c_str()) == 0; };
  return value && std::none_of(setup->lenient.begin(), setup->lenient.end(), matches);
}

// Unlike data_ptr(), this leaves a copy-on-write tensor as it is, and tells where an empty one would start.
inline Address address_of(const at::Tensor& tensor) {
  const auto& self = *tensor.unsafeGetTensorImpl();
  return Address(self.unsafe_storage().data()) + self.storage_offset() * self.dtype().itemsize();
}

}  // namespace torch_native
