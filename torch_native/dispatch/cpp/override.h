// Our kernel in one slot of the dispatcher's table. Torch does not guard that table against running threads. Switching
// is safe because the kernel is a bare function: a thread that reads the slot late or half changed finds nothing freed.
//
// A kernel that another library registers over ours may hand calls on to ours, and would fail if that were removed. So
// one that is covered stays when it is switched off, and lets every call through.

#pragma once

#include <ATen/SavedTensorHooks.h>
#include <torch/library.h>

#include "node.h"

namespace torch_native {

inline Object argument_to_python(const c10::IValue& value, const c10::TypePtr& type) {
  if (value.isNone()) return none();
  if (auto optional = type->cast<c10::OptionalType>()) return argument_to_python(value, optional->getElementType());
  if (value.isTensor()) return to_python(value.toTensor());
  if (type->kind() == c10::TypeKind::ScalarTypeType) {
    return to_python(reinterpret_cast<PyObject*>(torch::getTHPDtype(value.toScalarType())));
  }
  if (value.isBool()) return Object(PyBool_FromLong(value.toBool()));
  if (value.isInt()) return to_python(value.toInt());
  if (value.isUnsigned()) return Object(PyLong_FromUnsignedLongLong(value.toUInt()));
  if (value.isDouble()) return Object(PyFloat_FromDouble(value.toDouble()));
  if (value.isComplexDouble()) {
    return Object(PyComplex_FromDoubles(value.toComplexDouble().real(), value.toComplexDouble().imag()));
  }
  if (value.isString()) return to_python(value.toStringView());
  Object items(PyList_New(0));
  for (const auto& item : value.toListRef()) PyList_Append(items, argument_to_python(item, type->containedType(0)));
  return items;
}

// `ask(args, kwargs)` calls Python. That gives a record, or else serves the call, which fills in `results`.
template <class Ask>
Answer ask_python(const Entry& entry, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                  Tensors& results, Ask ask) {
  return in_python([&] {
    Object args(PyList_New(0));
    Object kwargs(PyDict_New());
    for (size_t at = 0; at < arguments.size(); ++at) {
      const auto& parameter = schema.arguments()[at];
      Object value = argument_to_python(arguments[at], parameter.real_type());
      if (parameter.kwarg_only()) {
        PyDict_SetItemString(kwargs, parameter.name().c_str(), value);
      } else {
        PyList_Append(args, value);
      }
    }
    return answer_or_results(entry, ask(Object(PyList_AsTuple(args)), kwargs), results);
  });
}

using Beneath = std::shared_ptr<c10::SafeKernelFunction>;

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <DispatchKey slot>
class Override {
 public:
  // With no entry, it switches the override off. `beneath` is given if it takes over from our Python kernel.
  static void set(const c10::OperatorHandle& op, Entry* entry, Beneath beneath) {
    std::unique_lock lock(records.mutex);
    Override& self = all_[op];
    bool is_on = entry != nullptr;
    if (is_on) self.entry_ = entry;
    lock.unlock();
    bool was_on = self.is_on_.exchange(is_on);
    if (was_on != is_on) self.install(op, beneath);
  }

 private:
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
  Beneath install(const c10::OperatorHandle& op, Beneath found = nullptr) {
    Beneath old;  // it may be Python's, so it is freed after the locks
    std::lock_guard switching(switching_);
    if (is_covered(op)) return nullptr;
    library_.reset();
    if (!found && op.hasComputedKernelForDispatchKey(slot)) {
      found = std::make_shared<c10::SafeKernelFunction>(op.getComputedKernelForDispatchKey(slot));
    }
    {
      std::lock_guard lock(records.mutex);
      old = std::exchange(beneath_, found);
    }
    if (is_on_) {
      IgnoreWarnings ignore;
      c10::WarningUtils::WarningHandlerGuard guard(&ignore);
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
      bool is_removed = error.msg().starts_with("SafeKernelFunction has been invalidated") && stack->size() == size;
      if (!is_removed) throw;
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
    try {
      self.serve(op, keys, stack);
    } catch (const RaisedInPython& exception) {
      throw_through_torch(exception);
    }
  }

  void serve(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    Entry& entry = *entry_;
    const auto& schema = op.schema();
    auto arguments = torch::jit::last(*stack, schema.arguments().size());
    Call call(&entry);
    for (const auto& argument : arguments) call.add(argument);

    Tensors results;
    auto decide = [&](PyObject* args, PyObject* kwargs) { return entry.decide(call, args, kwargs); };
    auto detour = [&](PyObject* args, PyObject* kwargs) { return call_python(entry.detour, args, kwargs); };
    RecordPointer record =
        entry.record_for(call, [&] { return ask_python(entry, schema, arguments, results, decide); });
    if (record && record->decision->node && at::SavedTensorDefaultHooks::get_hooks()) {
      call.has_key = false;  // only Python can tell whether they are a checkpoint's
      record = ask_python(entry, schema, arguments, results, decide).record;
    }
    if (record && record->decision->is_detour) record = ask_python(entry, schema, arguments, results, detour).record;
    if (record) {
      record->decision->count();
      if (record->decision->refusal) {
        call_beneath(op, keys, stack);
        return entry.object_if_strict(*record->decision);
      }
      results = replay(*record, call, false, nullptr);
    }

    torch::jit::drop(*stack, arguments.size());
    if (entry.returns_list) {
      stack->emplace_back(at::TensorList(results));
    } else {
      for (auto& result : results) stack->emplace_back(std::move(result));
    }
  }
};

}  // namespace torch_native
