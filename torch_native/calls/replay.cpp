// Replays calls that Python has decided before.
//
// A call's key is all that the decision may depend on: the layouts of its tensors, its other arguments, the thread's
// dispatch state, and the CUDA context. Its record is the allocations and launches of a plan, or a refusal. On a miss,
// Python (`replay.py`) supplies the record, or serves the call itself. Nothing here knows an op.
//
// No lock is held while Python runs. A direct call lets go of the GIL while it launches, as torch's functions do.

#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pthread.h>
#include <pybind11/functional.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>
#include <tvm/ffi/c_api.h>

#include <bit>

#include "snapshot.h"
#include "streams.h"

namespace {

using namespace torch_native;
using c10::DispatchKey;
using Tensors = c10::SmallVector<at::Tensor, 4>;
using Address = uintptr_t;

// What Python sets once. It is never freed, like all else that a thread could still be using at exit.
struct Setup {
  py::object interpreter;            // (inputs, outputs, scratch, launch): calls `launch` with a stream
  std::vector<std::string> lenient;  // the values of TORCH_NATIVE_STRICT that mean off
  size_t capacity;                   // bytes of records
}* setup;

bool is_strict() {
  const char* value = std::getenv("TORCH_NATIVE_STRICT");
  auto matches = [&](const std::string& off) { return !strcasecmp(value, off.c_str()); };
  return value && std::none_of(setup->lenient.begin(), setup->lenient.end(), matches);
}

// Unlike data_ptr(), this leaves a copy-on-write tensor as it is, and tells where an empty one would start.
Address address_of(const at::Tensor& tensor) {
  const auto& self = *tensor.unsafeGetTensorImpl();
  return Address(self.unsafe_storage().data()) + self.storage_offset() * self.dtype().itemsize();
}

// ---------------------------------------------------------------------------------------------------------- keys

using Key = c10::SmallVector<int64_t, 256>;

size_t hash_of(c10::IntArrayRef key) {
  size_t hash = 0;
  for (auto word : key) hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ hash >> 32;
}

// One pass over the arguments of a call, whether they come from the dispatcher or from Python.
class Call {
 public:
  Key key;
  bool has_key = true;  // false if an argument is of a kind that a key cannot describe
  c10::SmallVector<const at::Tensor*, 32> tensors;

  explicit Call(const void* entry) {
    auto local = c10::impl::tls_local_dispatch_key_set();
    int64_t dtypes =
        int(at::autocast::get_autocast_dtype(at::kCUDA)) << 8 | int(c10::get_default_dtype_as_scalartype());
    int64_t modes = dtypes << 32 | c10::impl::TorchDispatchModeTLS::stack_len() << 3 |
                    at::impl::torch_function_mode_enabled() << 2 | c10::GradMode::is_enabled() << 1 |
                    c10::InferenceMode::is_enabled();
    key.append({int64_t(entry), int64_t(local.included_.raw_repr()), int64_t(local.excluded_.raw_repr()), modes});
  }

  void add(const c10::IValue& value) {
    if (value.isTensor()) return add(value.toTensor());
    if (value.isNone()) return key.push_back(kNone);
    if (value.isBool()) return key.append({kBool, value.toBool()});
    if (value.isInt()) return key.append({kInt, value.toInt()});
    if (value.isDouble()) return add(value.toDouble());
    if (value.isComplexDouble()) return add(value.toComplexDouble().real(), value.toComplexDouble().imag());
    if (value.isString()) return add(std::string_view(value.toStringRef()));
    if (!value.isList()) return void(has_key = false);
    key.append({kList, int64_t(value.toListRef().size())});
    for (const auto& item : value.toListRef()) add(item);
  }

  void add(PyObject* value) {
    int overflow = 0;
    if (THPVariable_CheckExact(value)) {
      add(THPVariable_Unpack(value));
    } else if (PyLong_CheckExact(value)) {
      key.append({kInt, PyLong_AsLongLongAndOverflow(value, &overflow)});
      has_key &= !overflow;
    } else if (value == Py_None || PyBool_Check(value) || THPDtype_Check(value) || THPMemoryFormat_Check(value)) {
      key.append({kSingleton, int64_t(value)});
    } else if (THPDevice_Check(value) && reinterpret_cast<THPDevice*>(value)->device.has_index()) {
      key.append({kDevice, int64_t(std::hash<c10::Device>{}(reinterpret_cast<THPDevice*>(value)->device))});
    } else if (PyFloat_CheckExact(value)) {
      add(PyFloat_AS_DOUBLE(value));
    } else if (PyComplex_CheckExact(value)) {
      add(PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value));
    } else if (PyUnicode_CheckExact(value)) {
      add(py::handle(value).cast<std::string_view>());
    } else if (PyTuple_Check(value) || PyList_Check(value)) {
      key.append({kList, PySequence_Fast_GET_SIZE(value)});
      for (auto at = 0; at < PySequence_Fast_GET_SIZE(value); ++at) add(PySequence_Fast_GET_ITEM(value, at));
    } else {
      has_key = false;
    }
  }

 private:
  enum Tag : int64_t { kNone, kBool, kInt, kFloat, kComplex, kString, kSingleton, kDevice, kList, kTensor };

  void add(double value) { key.append({kFloat, c10::bit_cast<int64_t>(value)}); }

  void add(double real, double imaginary) {
    key.append({kComplex, c10::bit_cast<int64_t>(real), c10::bit_cast<int64_t>(imaginary)});
  }

  void add(std::string_view text) {
    key.append({kString, int64_t(text.size())});
    key.append(text.begin(), text.end());
  }

  void add(const at::Tensor& tensor) {
    constexpr auto views = c10::DispatchKeySet({DispatchKey::Negative, DispatchKey::Conjugate});
    constexpr auto plain = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | views;
    if (!tensor.defined()) return key.push_back(kNone);
    const auto& self = *tensor.unsafeGetTensorImpl();
    auto keys = self.key_set() - plain;
    bool is_dense = keys == c10::DispatchKeySet(DispatchKey::CUDA) || keys == c10::DispatchKeySet(DispatchKey::CPU);
    if (!is_dense || !self.unsafe_storage()) return void(has_key = false);
    auto sizes = self.sizes(), strides = self.strides();
    int64_t traits = kTensor | sizes.size() << 8 | int64_t(tensor.scalar_type()) << 24 |
                     int64_t(uint8_t(self.device().index())) << 32 | int64_t(address_of(tensor) & 15) << 40 |
                     int64_t(!self.unsafe_storage().data()) << 44;
    if (self.autograd_meta())
      traits |= int64_t(self.requires_grad()) << 45 | int64_t(tensor._fw_grad(0).defined()) << 46;
    key.push_back(traits);
    key.push_back(self.key_set().raw_repr());
    for (size_t dim = 0; dim < sizes.size(); ++dim) key.push_back(sizes[dim]), key.push_back(strides[dim]);
    if (tensors.empty() && self.is_cuda()) key.push_back(current_context(self.device().index()));
    tensors.push_back(&tensor);
  }
};

// ------------------------------------------------------------------------------------------------------- records

struct Output {
  std::vector<int64_t> shape, strides;
  at::ScalarType dtype;
};

struct Step {
  Address function;                   // a tvm-ffi handle, which takes the address of the words and a stream
  std::vector<size_t> operand_words;  // each holds a position among the operands: inputs, outputs, scalars, scratch
  std::vector<uint64_t> words;
};

struct Range {
  Address start, end;

  Range(const at::Tensor& tensor, at::IntArrayRef shape, at::IntArrayRef strides)
      : start(address_of(tensor)), end(start + at::detail::computeStorageNbytes(shape, strides, tensor.itemsize())) {}

  bool meets(const Range& other) const { return std::max(start, other.start) < std::min(end, other.end); }
};

struct Record {
  Address tally = 0;                           // of an int64 that counts its calls, or 0
  std::optional<std::string> refusal;          // the reason, if the call goes to torch
  bool is_kept = true;                         // false if it holds for one call only
  int device = -1;                             // -1 for the interpreter
  std::vector<size_t> inputs;                  // positions among the call's tensors
  std::vector<std::optional<size_t>> written;  // the same for each output, unless it is allocated
  std::vector<Output> outputs;
  std::vector<uint64_t> scalars;
  std::vector<int64_t> scratch;
  std::vector<Step> steps;
  std::vector<std::optional<size_t>> results;  // the outputs that the call returns, and None for an empty one
  bool is_detour = false;                      // Python serves the call, but need not decide that again

  void count() const {
    if (tally) __atomic_fetch_add(reinterpret_cast<int64_t*>(tally), 1, __ATOMIC_RELAXED);
  }

  size_t bytes() const {
    size_t total = sizeof(Record) + 8 * inputs.size() + outputs.size() * 2 * sizeof(Output);
    for (const auto& step : steps) total += sizeof(Step) + 8 * (step.words.size() + step.operand_words.size());
    return total;
  }

  // Whether a tensor to be written overlaps another. Addresses are not in the key, so Python decides such a call.
  bool has_overlap(const Call& call) const {
    for (size_t number = 0; number < written.size(); ++number) {
      if (!written[number]) continue;
      const auto& out = *call.tensors[*written[number]];
      Range range(out, outputs[number].shape, outputs[number].strides);
      auto meets = [&](const at::Tensor& other, at::IntArrayRef shape, at::IntArrayRef strides) {
        return (out.numel() || out.is_alias_of(other)) && range.meets({other, shape, strides});
      };
      for (auto position : inputs) {
        const auto& input = *call.tensors[position];
        if (position != written[number] && meets(input, input.sizes(), input.strides())) return true;
      }
      for (size_t other = 0; other < written.size(); ++other) {
        if (other == number || !written[other]) continue;
        if (meets(*call.tensors[*written[other]], outputs[other].shape, outputs[other].strides)) return true;
      }
    }
    return false;
  }

  Tensors replay(const Call& call, bool bumps_versions) const {
    c10::OptionalDeviceGuard guard;
    if (device >= 0) guard.reset_device(c10::Device(c10::kCUDA, device));
    Tensors targets, buffers, returned;
    for (const auto& output : outputs) {
      auto given = written[targets.size()];
      bool bumps = given && bumps_versions && std::find(inputs.begin(), inputs.end(), *given) == inputs.end();
      targets.push_back(given ? made_ready(*call.tensors[*given], output, bumps)
                              : allocate(output.shape, output.strides, output.dtype));
    }
    for (auto size : scratch) buffers.push_back(allocate({size}, {1}, at::kByte));

    c10::SmallVector<uint64_t, 64> operands;
    for (auto position : inputs) operands.push_back(address_of(*call.tensors[position]));
    for (const auto& target : targets) operands.push_back(address_of(target));
    operands.append(scalars.begin(), scalars.end());
    for (const auto& buffer : buffers) operands.push_back(address_of(buffer));
    if (device >= 0) {
      launch(operands, Address(current_stream(device)));
    } else {
      py::gil_scoped_acquire gil;
      std::vector<at::Tensor> read;
      for (auto position : inputs) read.push_back(*call.tensors[position]);
      std::function<void(Address)> launch_on = [&](Address stream) { launch(operands, stream); };
      setup->interpreter(read, at::TensorList(targets).vec(), at::TensorList(buffers).vec(), launch_on);
    }
    for (auto output : results) returned.push_back(output ? std::move(targets[*output]) : at::Tensor());
    return returned;
  }

 private:
  at::Tensor allocate(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype) const {
    auto* allocator = device < 0 ? c10::GetCPUAllocator() : at::detail::getCUDAHooks().getCUDADeviceAllocator();
    c10::DispatchKeySet keys(device < 0 ? DispatchKey::CPU : DispatchKey::CUDA);
    return at::detail::empty_strided_generic(shape, strides, allocator, keys, dtype);
  }

  static const at::Tensor& made_ready(const at::Tensor& tensor, const Output& output, bool bumps_version) {
    if (tensor.sizes() != output.shape) {
      at::AutoDispatchBelowADInplaceOrView guard;
      tensor.resize_(output.shape).as_strided_(output.shape, output.strides);
    }
    tensor.storage().mutable_data();  // a copy-on-write tensor gets memory of its own
    if (bumps_version) tensor.unsafeGetTensorImpl()->bump_version();
    return tensor;
  }

  void launch(c10::ArrayRef<uint64_t> operands, Address stream) const {
    for (const auto& step : steps) {
      c10::SmallVector<uint64_t, 512> words(step.words.begin(), step.words.end());
      for (auto at : step.operand_words) words[at] = operands[words[at]];
      TVMFFIAny arguments[2] = {}, result = {};
      arguments[0].type_index = arguments[1].type_index = kTVMFFIInt;
      arguments[0].v_int64 = int64_t(words.data());
      arguments[1].v_int64 = int64_t(stream);
      if (!TVMFFIFunctionCall(TVMFFIObjectHandle(step.function), arguments, 2, &result)) continue;
      TVMFFIObjectHandle error;
      TVMFFIErrorMoveFromRaised(&error);
      std::string message(TVMFFIErrorGetCellPtr(error)->message.data, TVMFFIErrorGetCellPtr(error)->message.size);
      TVMFFIObjectDecRef(error);
      TORCH_CHECK(false, "a torch_native kernel could not be launched: ", message);
    }
  }
};

using RecordPointer = std::shared_ptr<Record>;

// Every record of the process. When they outgrow their bytes, all are dropped; Python still has the latest plans.
class Records {
 public:
  std::mutex mutex;
  std::atomic<int64_t> generation = 0;  // rises when `forget` outdates the decisions that are under way

  RecordPointer find(const Key& key) {
    std::lock_guard lock(mutex);
    auto found = records_.find(c10::IntArrayRef(key));
    return found == records_.end() ? nullptr : found->second;
  }

  void keep(c10::IntArrayRef key, const RecordPointer& record, int64_t decided_in) {
    size_t size = sizeof(*records_.begin()) + key.size() * sizeof(int64_t) + record->bytes();
    std::lock_guard lock(mutex);
    if (bytes_ + size > setup->capacity) records_.clear(), bytes_ = 0;
    if (decided_in == generation && records_.insert_or_assign(key.vec(), record).second) bytes_ += size;
  }

  void forget() {
    std::lock_guard lock(mutex);
    records_.clear(), bytes_ = 0, ++generation;
  }

  size_t bytes() {
    std::lock_guard lock(mutex);
    return bytes_;
  }

 private:
  struct ByWords {  // looks a key up without copying it
    using is_transparent = void;
    size_t operator()(c10::IntArrayRef key) const { return hash_of(key); }
    bool operator()(c10::IntArrayRef a, c10::IntArrayRef b) const { return a == b; }
  };
  std::unordered_map<std::vector<int64_t>, RecordPointer, ByWords, ByWords> records_;
  size_t bytes_ = 0;
}& records = *new Records;

// ------------------------------------------------------------------------------------------------------- entries

// For an op whose bits are torch's: planning a small call costs more than it saves, unless the call keeps recurring.
// The first few that repeat at all are planned, and after those only one that has come back many times.
struct Patience {
  static inline std::atomic<int> hurried = 0;  // while this is positive, every call is planned at once
  size_t small_bytes, free_plans, repeats;
  RecordPointer refusal;
  struct Seen {
    size_t hash, times;
  };
  std::array<Seen, 4096> seen = {};  // this and the next two are under `records.mutex`
  size_t plans = 0;
  int64_t generation = 0;  // of the records that they are about

  bool waits(const Call& call) {
    size_t bytes = 0;
    for (const auto* tensor : call.tensors) bytes += tensor->nbytes();
    return bytes <= small_bytes && !hurried && !has_earned_a_plan(hash_of(call.key)) && !is_strict() &&
           !is_captured(call);
  }

  bool has_earned_a_plan(size_t hash) {
    std::lock_guard lock(records.mutex);
    if (generation != records.generation) generation = records.generation, seen = {}, plans = 0;
    Seen& slot = seen[hash % seen.size()];
    slot = {hash, slot.hash == hash ? slot.times + 1 : 1};
    if (slot.times < (plans < free_plans ? 2 : repeats)) return false;
    ++plans;
    return true;
  }

  // A call in a CUDA graph is made once, and runs many times.
  static bool is_captured(const Call& call) {
    return !call.tensors.empty() && call.tensors[0]->is_cuda() && is_capturing(call.tensors[0]->get_device());
  }
};

// One way into an op: its public function, its registered op, or an ATen overload. `replay.Entry` describes the fields.
struct Entry {
  py::object on_miss, reference, detour, pair, on_strict;
  std::optional<std::string> event;
  bool bumps_versions, returns_list;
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
    for (auto [name, value] : py::reinterpret_borrow<py::dict>(kwargs)) call.add(name.ptr()), call.add(value.ptr());
    py::object answer;
    RecordPointer record = record_for(call, [&]() -> RecordPointer {
      answer = on_miss(args, kwargs, call.has_key);
      return py::isinstance<Record>(answer) ? answer.cast<RecordPointer>() : nullptr;
    });
    if (!record) return answer;
    if (record->is_detour) return detour(args, kwargs);
    record->count();
    if (record->refusal) {
      PyObject* keywords = PyDict_GET_SIZE(kwargs.ptr()) ? kwargs.ptr() : nullptr;  // torch searches an empty dict too
      answer = py::reinterpret_steal<py::object>(PyObject_Call(reference.ptr(), args.ptr(), keywords));
      if (!answer) throw py::error_already_set();
      object_if_strict(*record);
      return answer;
    }
    at::RecordFunction profiled(at::RecordScope::FUNCTION);
    if (event && profiled.isActive()) profiled.before(*event);
    Tensors results;
    {
      py::gil_scoped_release no_gil;  // a launch waits if the GPU's queue is full
      results = record->replay(call, bumps_versions);
    }
    return results.size() == 1 && !returns_list ? py::cast(std::move(results[0])) : pair(at::TensorList(results).vec());
  }
};

// `entry.call(args, kwargs)`. It is a bare CPython function, which skips pybind11's dispatch.
PyObject* call_entry(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(arguments[0]) && PyDict_Check(arguments[1]), "expected args and kwargs");
  auto& entry = *static_cast<Entry*>(PyCapsule_GetPointer(capsule, nullptr));
  return entry.call_from_python(arguments[0], arguments[1]).release().ptr();
  END_HANDLE_TH_ERRORS
}

// ----------------------------------------------------------------------------------------------------- overrides

py::object to_python(const c10::IValue& value, const c10::TypePtr& type) {
  if (value.isNone()) return py::none();
  if (auto optional = type->cast<c10::OptionalType>()) return to_python(value, optional->getElementType());
  if (value.isTensor()) return py::cast(value.toTensor());
  if (type->kind() == c10::TypeKind::ScalarTypeType) return py::cast(value.toScalarType());
  if (value.isScalar()) return py::cast(value.toScalar());
  if (value.isString()) return py::cast(value.toStringRef());
  py::list items;
  for (const auto& item : value.toListRef()) items.append(to_python(item, type->containedType(0)));
  return items;
}

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Our kernel in one slot of the dispatcher's table. Torch does not guard that table against running threads. Switching
// is safe because the kernel is a bare function: a thread that reads the slot late or half changed finds nothing freed.
//
// A kernel that another library registers over ours may hand calls on to ours, and would fail if that were removed. So
// one that is covered stays when it is switched off, and lets every call through.
template <DispatchKey slot>
class Override {
 public:
  static void set(const c10::OperatorHandle& op, Entry* entry) {
    std::unique_lock lock(records.mutex);
    Override& self = all_[op];
    if (entry) self.entry_ = entry;
    lock.unlock();
    if (self.is_on_.exchange(entry != nullptr) != (entry != nullptr)) self.install(op);
  }

 private:
  using Beneath = std::shared_ptr<c10::SafeKernelFunction>;
  static inline auto& all_ = *new std::unordered_map<c10::OperatorHandle, Override>;  // under `records.mutex`
  std::atomic<Entry*> entry_ = nullptr;
  std::atomic<bool> is_on_ = false;
  Beneath beneath_;  // the kernel that ours replaced; under `records.mutex`
  std::mutex switching_;
  std::optional<torch::Library> library_;

  bool is_covered(const c10::OperatorHandle& op) const {
    return library_ && op.getComputedKernelForDispatchKey(slot).debug().find(__FILE__) == std::string::npos;
  }

  // Finds the kernel beneath anew, and registers ours if it is on. It can do neither, and returns null, while covered.
  Beneath install(const c10::OperatorHandle& op) {
    Beneath found, old;  // the old one may be Python's, so it is freed after the locks
    std::lock_guard switching(switching_);
    if (is_covered(op)) return nullptr;
    library_.reset();
    if (op.hasComputedKernelForDispatchKey(slot)) {
      found = std::make_shared<c10::SafeKernelFunction>(op.getComputedKernelForDispatchKey(slot));
    }
    {
      std::lock_guard lock(records.mutex);
      old = std::exchange(beneath_, found);
    }
    if (is_on_) {
      Quiet quiet;
      c10::WarningUtils::WarningHandlerGuard guard(&quiet);
      library_.emplace(torch::Library::IMPL, "aten", slot, __FILE__, __LINE__);
      library_->impl(c10::toString(op.operator_name()).c_str(), torch::CppFunction::makeFromBoxedFunction<&kernel>());
    }
    return found;
  }

  void call_beneath(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    std::unique_lock lock(records.mutex);
    Beneath beneath = beneath_;
    lock.unlock();
    TORCH_CHECK_NOT_IMPLEMENTED(beneath, op.operator_name(), " has no kernel for ", slot);
    size_t size = stack->size();
    try {
      return beneath->callBoxed(op, keys, stack);
    } catch (const c10::Error& error) {  // torch has no other way to tell that its library has removed the kernel
      if (error.msg().find("SafeKernelFunction has been invalidated") != 0 || stack->size() != size) throw;
    }
    if (Beneath found = install(op)) return found->callBoxed(op, keys, stack);
    // Only the removed kernel still knows what lies beneath it. Its handle has a copy of it as its first member.
    reinterpret_cast<const c10::KernelFunction*>(beneath.get())->callBoxed(op, keys, stack);
  }

  static void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    std::unique_lock lock(records.mutex);
    Override& self = all_.at(op);
    lock.unlock();
    if (!self.is_on_) return self.call_beneath(op, keys, stack);
    Entry& entry = *self.entry_;
    const auto& schema = op.schema().arguments();
    auto arguments = torch::jit::last(*stack, schema.size());
    Call call(&entry);
    for (const auto& argument : arguments) call.add(argument);

    Tensors results;
    auto in_python = [&](const py::object& function, auto... more) -> RecordPointer {
      py::gil_scoped_acquire gil;
      py::list args;
      py::dict kwargs;
      for (size_t at = 0; at < schema.size(); ++at) {
        py::object value = to_python(arguments[at], schema[at].real_type());
        schema[at].kwarg_only() ? void(kwargs[schema[at].name().c_str()] = value) : args.append(value);
      }
      py::object answer = function(py::tuple(args), kwargs, more...);
      if (py::isinstance<Record>(answer)) return answer.cast<RecordPointer>();
      for (auto result : py::isinstance<py::tuple>(answer) ? py::tuple(answer) : py::tuple(py::make_tuple(answer))) {
        results.push_back(result.is_none() ? at::Tensor() : result.cast<at::Tensor>());
      }
      return nullptr;
    };
    RecordPointer record = entry.record_for(call, [&] { return in_python(entry.on_miss, call.has_key); });
    if (record && record->is_detour) record = in_python(entry.detour);
    if (record) record->count();
    if (record && record->refusal) {
      self.call_beneath(op, keys, stack);
      return entry.object_if_strict(*record);
    }
    if (record) results = record->replay(call, false);
    torch::jit::drop(*stack, schema.size());
    if (entry.returns_list) return void(stack->emplace_back(at::TensorList(results)));
    for (auto& result : results) stack->emplace_back(std::move(result));
  }
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using std::optional, std::string, std::vector;
  auto unlock = [] { records.mutex.unlock(); };
  pthread_atfork([] { records.mutex.lock(); }, unlock, unlock);

  py::class_<Record, RecordPointer> record(module, "Record", py::module_local());
  module.def("refusal", [](Address tally, string reason, bool is_kept) {
    auto record = std::make_shared<Record>();
    record->tally = tally, record->refusal = reason, record->is_kept = is_kept;
    return record;
  });
  module.def("detour", [] {
    auto record = std::make_shared<Record>();
    record->is_detour = true;
    return record;
  });
  module.def("record", [](Address tally, int device, vector<size_t> inputs, vector<optional<size_t>> written,
                          vector<std::tuple<vector<int64_t>, vector<int64_t>, at::ScalarType>> outputs,
                          vector<uint64_t> scalars, vector<int64_t> scratch,
                          vector<std::tuple<Address, vector<size_t>, std::string_view>> steps,
                          vector<optional<size_t>> results) {
    auto record =
        std::make_shared<Record>(Record{tally, {}, true, device, inputs, written, {}, scalars, scratch, {}, results});
    for (auto& [shape, strides, dtype] : outputs) record->outputs.push_back({shape, strides, dtype});
    for (auto& [function, operand_words, block] : steps) {
      record->steps.push_back({function, operand_words, vector<uint64_t>(block.size() / sizeof(uint64_t))});
      std::memcpy(record->steps.back().words.data(), block.data(), block.size());
    }
    return record;
  });
  py::class_<Patience, std::shared_ptr<Patience>>(module, "Patience", py::module_local())
      .def(py::init<size_t, size_t, size_t, RecordPointer>());
  py::class_<Entry, std::unique_ptr<Entry, py::nodelete>>(module, "Entry", py::module_local())
      .def(py::init<py::object, py::object, py::object, py::object, py::object, optional<string>, bool, bool,
                    std::shared_ptr<Patience>>())
      .def_property_readonly("call", [](Entry& entry) {
        static PyMethodDef method = {"call", PyCFunction(reinterpret_cast<void*>(call_entry)), METH_FASTCALL, nullptr};
        return py::reinterpret_steal<py::object>(PyCFunction_New(&method, py::capsule(&entry).ptr()));
      });

  module.def("set_up",
             [](std::array<Address, 4> for_streams, py::object interpreter, vector<string> lenient, size_t bytes) {
               stream_functions = std::bit_cast<StreamFunctions>(for_streams);
               setup = new Setup{interpreter, lenient, bytes};
             });
  module.def("snapshot", snapshot);
  module.def("hurry", [](int change) { Patience::hurried += change; });
  module.def("forget", [] { records.forget(); });
  module.def("record_bytes", [] { return records.bytes(); });
  module.def(
      "override",
      [](const string& name, const string& variant, const string& key, Entry* entry) {
        auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), variant.c_str());
        if (key == "CPU") Override<DispatchKey::CPU>::set(op, entry);
        if (key == "CUDA") Override<DispatchKey::CUDA>::set(op, entry);
        if (key == "AutogradCPU") Override<DispatchKey::AutogradCPU>::set(op, entry);
        if (key == "AutogradCUDA") Override<DispatchKey::AutogradCUDA>::set(op, entry);
        if (key == "AutocastCUDA") Override<DispatchKey::AutocastCUDA>::set(op, entry);
      },
      py::call_guard<py::gil_scoped_release>());
}
