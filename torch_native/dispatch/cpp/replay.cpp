// Replays calls that Python has decided before, or whose like it has. On a miss, Python (`replay.py`) supplies a record
// and perhaps a rule, or serves the call itself. Nothing here knows an op.
//
// This file is the extension's interface. Its headers each have one job, and are compiled with it as one unit.

#include <ATen/cuda/PhiloxCudaState.h>
#include <Python.h>
#include <pthread.h>
#include <pybind11/conduit/pybind11_conduit_v1.h>

#include "direct.h"
#include "override.h"

namespace {

using namespace torch_native;
using Arguments = PyObject* const*;

// (setup, a tensor, the address of its TensorImpl)
Object set_up(PyObject*, Arguments arguments) {
  bool is_as_declared = Address(tensor_in(arguments[1]).unsafeGetTensorImpl()) == from_python<Address>(arguments[2]);
  TORCH_CHECK(is_as_declared, "this version of torch lays its Python tensors out in another way");
  read(arguments[0], setup);
  TORCH_CHECK(setup.cuda_functions.size() * sizeof(Address) == sizeof(cuda));
  std::memcpy(&cuda, setup.cuda_functions.data(), sizeof(cuda));
  return none();
}

// (args, kwargs)
Object call_entry(PyObject* capsule, Arguments arguments) {
  TORCH_CHECK_TYPE(PyTuple_Check(arguments[0]) && PyDict_Check(arguments[1]), "expected args and kwargs");
  auto* entry = static_cast<Entry*>(PyCapsule_GetPointer(capsule, nullptr));
  return call_from_python(*entry, arguments[0], arguments[1]);
}

template <Object function(PyObject*, Arguments), Py_ssize_t count>
PyMethodDef method(const char* name) {
  auto wrapper = +[](PyObject* self, Arguments arguments, Py_ssize_t given) {
    return for_python([&] {
      TORCH_CHECK_TYPE(given == count, "expected ", count, " arguments");
      return function(self, arguments);
    });
  };
  return {name, PyCFunction(reinterpret_cast<void*>(wrapper)), METH_FASTCALL, nullptr};
}

// (fields). Returns the function that calls the entry, which is never freed.
Object new_entry(PyObject*, Arguments arguments) {
  static PyMethodDef call = method<call_entry, 2>("call");
  auto* entry = new Entry();
  read(arguments[0], *entry);
  return Object(PyCFunction_New(&call, Object(PyCapsule_New(entry, nullptr, nullptr))));
}

// (op, overload, dispatch key, an entry's function or None, the kernel that lies beneath our Python one or None)
Object set_override(PyObject*, Arguments arguments) {
  auto name = from_python<std::string>(arguments[0]);
  auto variant = from_python<std::string>(arguments[1]);
  auto key = from_python<std::string>(arguments[2]);
  Entry* entry = arguments[3] == Py_None ? nullptr : entry_of(arguments[3]);
  Beneath beneath;
  if (arguments[4] != Py_None) {
    auto* kernel = pybind11_conduit_v1::get_type_pointer_ephemeral<c10::SafeKernelFunction>(arguments[4]);
    if (!kernel) throw PythonError();
    beneath = std::make_shared<c10::SafeKernelFunction>(*kernel);
  }
  {
    WithoutGil no_gil;
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), variant.c_str());
    if (key == "CPU") Override<DispatchKey::CPU>::set(op, entry, beneath);
    if (key == "CUDA") Override<DispatchKey::CUDA>::set(op, entry, beneath);
    if (key == "AutogradCPU") Override<DispatchKey::AutogradCPU>::set(op, entry, beneath);
    if (key == "AutogradCUDA") Override<DispatchKey::AutogradCUDA>::set(op, entry, beneath);
    if (key == "AutocastCUDA") Override<DispatchKey::AutocastCUDA>::set(op, entry, beneath);
  }
  return none();
}

Object raise_pending(PyObject*, Arguments) { throw *pending_exception; }

Object take_snapshot(PyObject*, Arguments arguments) {
  TORCH_CHECK_TYPE(is_plain_tensor(arguments[0]), "expected a plain tensor");
  return to_python(snapshot(tensor_in(arguments[0]), is_parameter(arguments[0])));
}

// (the address of `CUDAGeneratorImpl::philox_cuda_state`, that of a generator, the increment of its offset)
Object reserve_philox(PyObject*, Arguments arguments) {
  using Reserve = at::PhiloxCudaState (*)(c10::GeneratorImpl*, uint64_t);
  auto reserve = reinterpret_cast<Reserve>(from_python<Address>(arguments[0]));
  auto* generator = reinterpret_cast<c10::GeneratorImpl*>(from_python<Address>(arguments[1]));
  auto increment = from_python<int64_t>(arguments[2]);
  at::PhiloxCudaState state;
  {
    WithoutGil no_gil;
    std::lock_guard lock(generator->mutex_);
    state = reserve(generator, increment);
  }
  return tuple_of(int64_t(state.captured_), int64_t(state.seed_.val), int64_t(state.offset_.val),
                  int64_t(state.offset_intragraph_));
}

Object hurry(PyObject*, Arguments arguments) {
  Patience::hurried += from_python<int>(arguments[0]);
  return none();
}

Object forget(PyObject*, Arguments) {
  records.forget();
  return none();
}

Object forget_shapes(PyObject*, Arguments) {
  records.forget_shapes();
  return none();
}

Object record_bytes(PyObject*, Arguments) { return to_python(int64_t(records.bytes())); }

}  // namespace

PyMODINIT_FUNC PyInit_torch_native_replay() {
  auto lock = [] { records.mutex.lock(); };
  auto unlock = [] { records.mutex.unlock(); };
  pthread_atfork(lock, unlock, unlock);

  static PyMethodDef methods[] = {
      method<set_up, 3>("set_up"),
      method<new_entry, 1>("entry"),
      method<set_override, 5>("override"),
      method<raise_pending, 0>("raise_pending"),
      method<take_snapshot, 1>("snapshot"),
      method<reserve_philox, 3>("reserve_philox"),
      method<hurry, 1>("hurry"),
      method<forget, 0>("forget"),
      method<forget_shapes, 0>("forget_shapes"),
      method<record_bytes, 0>("record_bytes"),
      {},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "torch_native_replay", nullptr, -1, methods, {}, {}, {}, {}};
  return PyModule_Create(&module);
}
