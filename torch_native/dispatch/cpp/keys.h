// A call's key is all that Python's decision may depend on. It has two parts. The sizes are the shapes and strides of
// its tensors, its ints, and the bits of its floats. All else is its family: the tensors' dtypes, ranks and alignments,
// the other arguments, the thread's dispatch state, and the CUDA context.

#pragma once

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/ivalue.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <bit>

#include "setup.h"

namespace torch_native {

using c10::DispatchKey;
using Words = c10::SmallVector<int64_t, 128>;

inline size_t hash_of(c10::IntArrayRef words) {
  size_t hash = 0;
  for (auto word : words) hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 32);
}

// One pass over the arguments of a call, whether they come from the dispatcher or from Python.
class Call {
 public:
  Words family;
  Words sizes;
  bool has_key = true;  // false if an argument is of a kind that a key cannot describe
  c10::SmallVector<const at::Tensor*, 32> tensors;
  c10::SmallVector<const at::Tensor*, 8> parameters;  // those of them that Python passed as an nn.Parameter
  PyObject* keyed = nullptr;                          // a `Keyed` argument

  explicit Call(const void* entry) {
    auto local = c10::impl::tls_local_dispatch_key_set();
    Modes modes = {
        .dispatch_modes = uint16_t(c10::impl::TorchDispatchModeTLS::stack_len()),
        .autocast_dtype = at::autocast::get_autocast_dtype(at::kCUDA),
        .default_dtype = c10::get_default_dtype_as_scalartype(),
        .has_function_mode = at::impl::torch_function_mode_enabled(),
        .records_gradients = c10::GradMode::is_enabled(),
        .is_inference = c10::InferenceMode::is_enabled(),
        .is_deterministic = at::globalContext().deterministicAlgorithms(),
    };
    int64_t included = local.included_.raw_repr();
    int64_t excluded = local.excluded_.raw_repr();
    family.append({int64_t(entry), included, excluded, std::bit_cast<int64_t>(modes)});
  }

  void add(const c10::IValue& value) {
    if (value.isTensor()) {
      add(value.toTensor());
    } else if (value.isNone()) {
      family.push_back(kNone);
    } else if (value.isBool()) {
      family.append({kBool, value.toBool()});
    } else if (value.isInt()) {
      add_size(kInt, value.toInt());
    } else if (value.isDouble()) {
      add(value.toDouble());
    } else if (value.isComplexDouble()) {
      add(value.toComplexDouble().real(), value.toComplexDouble().imag());
    } else if (value.isString()) {
      add(std::string_view(value.toStringRef()));
    } else if (value.isList()) {
      family.append({kList, int64_t(value.toListRef().size())});
      for (const auto& item : value.toListRef()) add(item);
    } else {
      has_key = false;
    }
  }

  void add(PyObject* value) {
    if (is_plain_tensor(value)) {
      add(tensor_in(value));
      if (is_parameter(value)) parameters.push_back(&tensor_in(value));
    } else if (PyLong_CheckExact(value)) {
      int overflow = 0;
      add_size(kInt, PyLong_AsLongLongAndOverflow(value, &overflow));
      has_key &= !overflow;
    } else if (THPDtype_Check(value)) {
      add_size(kDtype, int64_t(from_python<at::ScalarType>(value)));  // since the dispatcher has it as an int
    } else if (value == Py_None || PyBool_Check(value) || THPMemoryFormat_Check(value)) {
      family.append({kSingleton, int64_t(value)});
    } else if (THPDevice_Check(value)) {
      c10::Device device = reinterpret_cast<THPDevice*>(value)->device;
      family.append({kDevice, int64_t(std::hash<c10::Device>{}(device))});
      has_key &= device.has_index();  // otherwise it means the current one
    } else if (PyFloat_CheckExact(value)) {
      add(PyFloat_AS_DOUBLE(value));
    } else if (PyComplex_CheckExact(value)) {
      add(PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value));
    } else if (PyUnicode_CheckExact(value)) {
      add(from_python<std::string_view>(value));
    } else if (PyTuple_Check(value) || PyList_Check(value)) {
      family.append({kList, PySequence_Fast_GET_SIZE(value)});
      for (auto at = 0; at < PySequence_Fast_GET_SIZE(value); ++at) add(PySequence_Fast_GET_ITEM(value, at));
    } else if (PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(setup.keyed_type))) {
      add_serial(serial_of(value));
      keyed = value;
    } else {
      has_key = false;
    }
  }

  void add(at::TensorList list) {
    family.append({kList, int64_t(list.size())});
    for (const auto& tensor : list) add(tensor);
  }

  void add_serial(int64_t serial) { family.append({kKeyed, serial}); }

 private:
  enum Tag : uint8_t {
    kNone,
    kBool,
    kInt,
    kDtype,
    kFloat,
    kComplex,
    kString,
    kSingleton,
    kDevice,
    kList,
    kTensor,
    kKeyed
  };

  // Each of these two fills one word of a key, with no padding.
  struct Modes {
    uint16_t dispatch_modes;
    at::ScalarType autocast_dtype;
    at::ScalarType default_dtype;
    bool has_function_mode;
    bool records_gradients;
    bool is_inference;
    bool is_deterministic;
  };

  struct TensorTraits {
    uint64_t tag : 8;
    uint64_t rank : 16;
    uint64_t dtype : 8;
    uint64_t device : 8;
    uint64_t misalignment : 4;
    uint64_t has_memory : 1;
    uint64_t requires_grad : 1;
    uint64_t has_tangent : 1;
    uint64_t unused : 17 = 0;
  };

  void add_size(Tag tag, int64_t size) {
    family.push_back(tag);
    sizes.push_back(size);
  }

  void add(double value) { add_size(kFloat, std::bit_cast<int64_t>(value)); }

  void add(double real, double imaginary) {
    family.append({kComplex, std::bit_cast<int64_t>(real), std::bit_cast<int64_t>(imaginary)});
  }

  void add(std::string_view text) {
    family.append({kString, int64_t(text.size())});
    family.append(text.begin(), text.end());
  }

  static bool is_dense(const c10::TensorImpl& self) {
    constexpr auto views = c10::DispatchKeySet({DispatchKey::Negative, DispatchKey::Conjugate});
    constexpr auto plain = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | views;
    auto keys = self.key_set() - plain;
    bool is_plain = keys == c10::DispatchKeySet(DispatchKey::CUDA) || keys == c10::DispatchKeySet(DispatchKey::CPU);
    return is_plain && self.unsafe_storage();
  }

  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      family.push_back(kNone);
      return;
    }
    const auto& self = *tensor.unsafeGetTensorImpl();
    if (!is_dense(self)) {
      has_key = false;
      return;
    }
    auto shape = self.sizes();
    bool has_autograd = self.autograd_meta() != nullptr;
    TensorTraits traits = {
        .tag = kTensor,
        .rank = shape.size(),
        .dtype = uint8_t(tensor.scalar_type()),
        .device = uint8_t(self.device().index()),
        .misalignment = address_of(tensor) % 16,
        .has_memory = self.unsafe_storage().data() != nullptr,
        .requires_grad = has_autograd && self.requires_grad(),
        .has_tangent = has_autograd && tensor._fw_grad(0).defined(),
    };
    family.push_back(std::bit_cast<int64_t>(traits));
    family.push_back(self.key_set().raw_repr());
    for (auto extent : shape) sizes.push_back(extent);
    for (auto stride : self.strides()) sizes.push_back(stride);
    if (tensors.empty() && self.is_cuda()) family.push_back(current_context(self.device().index()));
    tensors.push_back(&tensor);
  }
};

}  // namespace torch_native
