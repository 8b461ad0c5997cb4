// A record is what Python decided for a call: the allocations and launches of a plan, a refusal, or a detour.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/functional.h>
#include <tvm/ffi/c_api.h>

#include "keys.h"

namespace torch_native {

constexpr int kInterpreter = -1;  // in place of a CUDA device's index

struct Output {
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  at::ScalarType dtype;
  std::optional<size_t> given;  // its position among the call's tensors, unless it is allocated
};

struct Launch {
  Address function;                   // a tvm-ffi handle, which takes the address of the words and a stream
  std::vector<size_t> operand_words;  // each holds a position among the operands: inputs, outputs, scalars, scratch
  std::vector<uint64_t> words;

  void run(c10::ArrayRef<uint64_t> operands, Address stream) const {
    std::vector<uint64_t> filled = words;
    for (auto at : operand_words) filled[at] = operands[filled[at]];
    TVMFFIAny arguments[] = {integer(Address(filled.data())), integer(stream)};
    TVMFFIAny result = {};
    int failed = TVMFFIFunctionCall(TVMFFIObjectHandle(function), arguments, 2, &result);
    TORCH_CHECK(!failed, "a torch_native kernel could not be launched: ", take_error());
  }

 private:
  static TVMFFIAny integer(Address value) {
    TVMFFIAny any = {};
    any.type_index = kTVMFFIInt;
    any.v_int64 = int64_t(value);
    return any;
  }

  static std::string take_error() {
    TVMFFIObjectHandle error;
    TVMFFIErrorMoveFromRaised(&error);
    const auto& text = TVMFFIErrorGetCellPtr(error)->message;
    std::string message(text.data, text.size);
    TVMFFIObjectDecRef(error);
    return message;
  }
};

// The addresses that a tensor spans, if it has this shape and these strides.
struct Span {
  Address start;
  Address end;

  Span(const at::Tensor& tensor, at::IntArrayRef shape, at::IntArrayRef strides)
      : start(address_of(tensor)), end(start + at::detail::computeStorageNbytes(shape, strides, tensor.itemsize())) {}

  bool meets(const Span& other) const { return std::max(start, other.start) < std::min(end, other.end); }
};

struct Record {
  Address tally = 0;                   // of an int64 that counts its calls, or 0
  std::optional<std::string> refusal;  // the reason, if the call goes to torch
  bool is_kept = true;                 // false if it holds for one call only
  bool is_detour = false;              // Python serves the call, but need not decide that again
  int device = kInterpreter;
  std::vector<size_t> inputs;  // positions among the call's tensors
  std::vector<Output> outputs;
  std::vector<uint64_t> scalars;
  std::vector<int64_t> scratch;
  std::vector<Launch> launches;
  std::vector<std::optional<size_t>> results;  // the outputs that the call returns, and None for an empty one

  void count() const {
    if (tally) __atomic_fetch_add(reinterpret_cast<int64_t*>(tally), 1, __ATOMIC_RELAXED);
  }

  size_t bytes() const {
    size_t total = sizeof(Record) + sizeof(size_t) * inputs.size() + 2 * sizeof(Output) * outputs.size();
    for (const auto& launch : launches) {
      total += sizeof(Launch) + sizeof(uint64_t) * (launch.words.size() + launch.operand_words.size());
    }
    return total;
  }

  // Whether a tensor to be written overlaps another. Addresses are not in the key, so Python decides such a call.
  bool has_overlap(const Call& call) const {
    return std::any_of(outputs.begin(), outputs.end(),
                       [&](const Output& output) { return output.given && overlaps_another(output, call); });
  }

  Tensors replay(const Call& call, bool bumps_versions) const {
    c10::OptionalDeviceGuard guard;
    if (device != kInterpreter) guard.reset_device(c10::Device(c10::kCUDA, device));
    Tensors targets;
    for (const auto& output : outputs) {
      targets.push_back(output.given ? made_ready(output, call, bumps_versions)
                                     : allocate(output.shape, output.strides, output.dtype));
    }
    Tensors buffers;
    for (auto size : scratch) buffers.push_back(allocate({size}, {1}, at::kByte));

    c10::SmallVector<uint64_t, 64> operands;
    for (auto position : inputs) operands.push_back(address_of(*call.tensors[position]));
    for (const auto& target : targets) operands.push_back(address_of(target));
    operands.append(scalars.begin(), scalars.end());
    for (const auto& buffer : buffers) operands.push_back(address_of(buffer));
    auto launch_all = [&](Address stream) {
      for (const auto& launch : launches) launch.run(operands, stream);
    };
    if (device == kInterpreter) {
      interpret(call, targets, buffers, launch_all);
    } else {
      launch_all(Address(current_stream(device)));
    }

    Tensors returned;
    for (auto output : results) returned.push_back(output ? std::move(targets[*output]) : at::Tensor());
    return returned;
  }

 private:
  bool overlaps_another(const Output& output, const Call& call) const {
    const auto& out = *call.tensors[*output.given];
    Span span(out, output.shape, output.strides);
    auto meets = [&](const at::Tensor& other, at::IntArrayRef shape, at::IntArrayRef strides) {
      bool stays_here = out.numel() || out.is_alias_of(other);  // an empty one is resized within its own storage
      return stays_here && span.meets({other, shape, strides});
    };
    for (auto position : inputs) {
      const auto& input = *call.tensors[position];
      if (position != output.given && meets(input, input.sizes(), input.strides())) return true;
    }
    for (const auto& other : outputs) {
      if (&other != &output && other.given && meets(*call.tensors[*other.given], other.shape, other.strides))
        return true;
    }
    return false;
  }

  at::Tensor allocate(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype) const {
    bool is_cpu = device == kInterpreter;
    auto* allocator = is_cpu ? c10::GetCPUAllocator() : at::detail::getCUDAHooks().getCUDADeviceAllocator();
    c10::DispatchKeySet keys(is_cpu ? DispatchKey::CPU : DispatchKey::CUDA);
    return at::detail::empty_strided_generic(shape, strides, allocator, keys, dtype);
  }

  // As in ATen, the version of an input that is updated does not rise.
  const at::Tensor& made_ready(const Output& output, const Call& call, bool bumps_versions) const {
    const auto& tensor = *call.tensors[*output.given];
    if (tensor.sizes() != output.shape) {
      at::AutoDispatchBelowADInplaceOrView guard;
      tensor.resize_(output.shape).as_strided_(output.shape, output.strides);
    }
    tensor.storage().mutable_data();  // a copy-on-write tensor gets memory of its own
    if (bumps_versions && std::find(inputs.begin(), inputs.end(), *output.given) == inputs.end()) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
    return tensor;
  }

  void interpret(const Call& call, at::TensorList targets, at::TensorList buffers,
                 const std::function<void(Address)>& launch_all) const {
    py::gil_scoped_acquire gil;
    std::vector<at::Tensor> read;
    for (auto position : inputs) read.push_back(*call.tensors[position]);
    setup->interpreter(read, targets.vec(), buffers.vec(), launch_all);
  }
};

using RecordPointer = std::shared_ptr<Record>;

}  // namespace torch_native
