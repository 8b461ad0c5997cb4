// A record is what Python decided for a call: the allocations and launches of a plan, a refusal, or a detour.
// `records.py` describes the fields.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "keys.h"
#include "launches.h"

namespace torch_native {

struct Output {
  size_t rank;
  at::ScalarType dtype;
  std::optional<size_t> given;
  size_t first_word;  // of its shape and strides
};

struct SavedAt {
  size_t position;
  bool is_snapshot;
};

struct Entry;

struct NodeLayout {
  PyObject* pullback;  // borrowed: it is an argument of the call, or else it is never freed
  int64_t serial;
  std::string name;
  Entry* backward;
  std::vector<std::optional<size_t>> inputs;
  std::vector<size_t> outputs;
  std::vector<SavedAt> saved_inputs;
  std::vector<SavedAt> saved_outputs;
  std::vector<uint8_t> are_floats;
  std::vector<size_t> aliased_outputs;
  std::vector<size_t> aliased_inputs;
};

// All of a record that does not depend on the sizes.
struct Decision {
  std::optional<std::string> refusal;
  bool is_detour;
  bool is_kept;
  bool is_put_off;
  int device;
  std::vector<size_t> inputs;
  std::vector<Output> outputs;
  size_t scalars;
  std::vector<size_t> views;
  size_t scratch;
  std::vector<Launch> launches;
  std::vector<std::optional<size_t>> results;
  std::optional<NodeLayout> node;

  size_t output_words;           // which come first in a record
  std::vector<Address> kernels;  // for each launch
  Address tally;                 // of an int64 that counts its calls, or 0

  void count() const {
    if (tally) __atomic_fetch_add(reinterpret_cast<int64_t*>(tally), 1, __ATOMIC_RELAXED);
  }

  size_t bytes() const {
    size_t total = sizeof(Decision) + sizeof(size_t) * inputs.size() + 2 * sizeof(Output) * outputs.size();
    for (const auto& launch : launches) total += sizeof(Launch) + sizeof(size_t) * launch.operand_words.size();
    return total;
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
  std::shared_ptr<const Decision> decision;
  std::vector<int64_t> words;

  // Whether a tensor to be written overlaps another. Addresses are not in the key, so Python decides such a call.
  bool has_overlap(const Call& call) const {
    return std::any_of(decision->outputs.begin(), decision->outputs.end(),
                       [&](const Output& output) { return output.given && overlaps_another(output, call); });
  }

  // Returns the outputs.
  Tensors run(const Call& call, bool bumps_versions) const {
    int device = decision->device;
    c10::OptionalDeviceGuard guard;
    if (device != kInterpreter) guard.reset_device(c10::Device(c10::kCUDA, device));
    const int64_t* scalars = words.data() + decision->output_words;
    const int64_t* offsets = scalars + decision->scalars;
    const int64_t* scratch = offsets + decision->views.size();
    const int64_t* next_launch = scratch + decision->scratch;

    Tensors targets;
    for (const auto& output : decision->outputs) {
      targets.push_back(output.given ? made_ready(output, call, bumps_versions)
                                     : allocate(shape_of(output), strides_of(output), output.dtype));
    }
    Tensors buffers;
    for (auto size : at::IntArrayRef(scratch, next_launch)) buffers.push_back(allocate({size}, {1}, at::kByte));

    c10::SmallVector<uint64_t, 64> operands;
    for (auto position : decision->inputs) operands.push_back(address_of(*call.tensors[position]));
    for (const auto& target : targets) operands.push_back(address_of(target));
    operands.append(scalars, offsets);
    for (auto operand : decision->views) operands.push_back(operands[operand] + *offsets++);
    for (const auto& buffer : buffers) operands.push_back(address_of(buffer));

    void* stream = device == kInterpreter ? open_interpreter(call, targets, buffers) : current_stream(device);
    for (size_t number = 0; number < decision->launches.size(); ++number) {
      const Launch& launch = decision->launches[number];
      launch.run(decision->kernels[number], next_launch, operands, device, stream);
      next_launch += launch.word_count();
    }
    if (device == kInterpreter) in_python([&] { call_python(setup.close_stream, int64_t(stream)); });
    return targets;
  }

  // A backward pass may return an output twice, or hand on a gradient that it has received.
  Tensors results_among(const Tensors& outputs, const Call& call) const {
    auto operand = [&](size_t number) -> const at::Tensor& {
      return number < outputs.size() ? outputs[number] : *call.tensors[decision->inputs[number - outputs.size()]];
    };
    Tensors returned;
    for (auto number : decision->results) returned.push_back(number ? operand(*number) : at::Tensor());
    return returned;
  }

 private:
  at::IntArrayRef shape_of(const Output& output) const { return {words.data() + output.first_word, output.rank}; }
  at::IntArrayRef strides_of(const Output& output) const { return {shape_of(output).end(), output.rank}; }

  bool overlaps_another(const Output& output, const Call& call) const {
    const auto& out = *call.tensors[*output.given];
    Span span(out, shape_of(output), strides_of(output));
    auto meets = [&](const at::Tensor& other, at::IntArrayRef shape, at::IntArrayRef strides) {
      bool stays_here = out.numel() || out.is_alias_of(other);  // an empty one is resized within its own storage
      return stays_here && span.meets({other, shape, strides});
    };
    for (auto position : decision->inputs) {
      const auto& input = *call.tensors[position];
      if (position != output.given && meets(input, input.sizes(), input.strides())) return true;
    }
    for (const auto& other : decision->outputs) {
      if (&other == &output || !other.given) continue;
      if (meets(*call.tensors[*other.given], shape_of(other), strides_of(other))) return true;
    }
    return false;
  }

  at::Tensor allocate(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype) const {
    bool is_cpu = decision->device == kInterpreter;
    auto* allocator = is_cpu ? c10::GetCPUAllocator() : at::detail::getCUDAHooks().getCUDADeviceAllocator();
    c10::DispatchKeySet keys(is_cpu ? DispatchKey::CPU : DispatchKey::CUDA);
    return at::detail::empty_strided_generic(shape, strides, allocator, keys, dtype);
  }

  // As in ATen, the version of an input that is updated on the side does not rise.
  bool is_versioned(const Output& output) const {
    auto has = [](const auto& list, size_t item) { return std::find(list.begin(), list.end(), item) != list.end(); };
    return has(decision->results, &output - decision->outputs.data()) || !has(decision->inputs, *output.given);
  }

  const at::Tensor& made_ready(const Output& output, const Call& call, bool bumps_versions) const {
    const auto& tensor = *call.tensors[*output.given];
    if (tensor.sizes() != shape_of(output)) {
      at::AutoDispatchBelowADInplaceOrView guard;
      tensor.resize_(shape_of(output)).as_strided_(shape_of(output), strides_of(output));
    }
    tensor.storage().mutable_data();  // a copy-on-write tensor gets memory of its own
    if (bumps_versions && is_versioned(output)) tensor.unsafeGetTensorImpl()->bump_version();
    return tensor;
  }

  void* open_interpreter(const Call& call, at::TensorList targets, at::TensorList buffers) const {
    Tensors inputs;
    for (auto position : decision->inputs) inputs.push_back(*call.tensors[position]);
    auto open = [&] {
      return from_python<Address>(call_python(setup.open_stream, at::TensorList(inputs), targets, buffers));
    };
    return reinterpret_cast<void*>(in_python(open));
  }
};

using RecordPointer = std::shared_ptr<const Record>;

inline void read(PyObject* object, Output& output) {
  read_field(object, "rank", output.rank);
  read_field(object, "dtype", output.dtype);
  read_field(object, "given", output.given);
}

inline void read(PyObject* object, SavedAt& saved) {
  read_field(object, "position", saved.position);
  read_field(object, "is_snapshot", saved.is_snapshot);
}

// From the function that calls it.
inline Entry* entry_of(PyObject* function) {
  return static_cast<Entry*>(PyCapsule_GetPointer(PyCFunction_GetSelf(function), nullptr));
}

inline void read(PyObject* object, NodeLayout& node) {
  node.pullback = Object(PyObject_GetAttrString(object, "pullback"));
  node.serial = serial_of(node.pullback);
  read_field(node.pullback, "name", node.name);
  node.backward = entry_of(Object(PyObject_GetAttrString(object, "backward")));
  read_field(object, "inputs", node.inputs);
  read_field(object, "outputs", node.outputs);
  read_field(object, "saved_inputs", node.saved_inputs);
  read_field(object, "saved_outputs", node.saved_outputs);
  read_field(object, "are_floats", node.are_floats);
  read_field(object, "aliased_outputs", node.aliased_outputs);
  read_field(object, "aliased_inputs", node.aliased_inputs);
}

inline void read(PyObject* object, Decision& decision) {
  read_field(object, "refusal", decision.refusal);
  read_field(object, "is_detour", decision.is_detour);
  read_field(object, "is_kept", decision.is_kept);
  read_field(object, "is_put_off", decision.is_put_off);
  read_field(object, "device", decision.device);
  read_field(object, "inputs", decision.inputs);
  read_field(object, "outputs", decision.outputs);
  read_field(object, "scalars", decision.scalars);
  read_field(object, "views", decision.views);
  read_field(object, "scratch", decision.scratch);
  read_field(object, "launches", decision.launches);
  read_field(object, "results", decision.results);
  read_field(object, "node", decision.node);
  decision.output_words = 0;
  for (auto& output : decision.outputs) {
    output.first_word = decision.output_words;
    decision.output_words += 2 * output.rank;
  }
}

// From an `Answer`.
inline void read(PyObject* object, RecordPointer& target) {
  auto decision = std::make_shared<Decision>();
  read_field(object, "decision", *decision);
  read_field(object, "kernels", decision->kernels);
  read_field(object, "tally", decision->tally);
  auto record = std::make_shared<Record>();
  record->decision = decision;
  read_packed_field(object, "words", record->words);
  target = record;
}

}  // namespace torch_native
