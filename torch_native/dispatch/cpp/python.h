// Python's objects, errors and lock. The extension uses the bare C API, since pybind11 would double its build time.

#pragma once

#include <Python.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "torch_private.h"

namespace torch_native {

// Python's error indicator says what went wrong.
struct PythonError {};

// An owned reference. It is made and destroyed under the GIL.
class Object {
 public:
  Object() = default;
  Object(Object&& other) : pointer_(other.release()) {}
  ~Object() { Py_XDECREF(pointer_); }

  // Takes over what a function of the C API has returned.
  explicit Object(PyObject* result) : pointer_(result) {
    if (!result) throw PythonError();
  }

  Object& operator=(Object&& other) {
    std::swap(pointer_, other.pointer_);
    return *this;
  }

  operator PyObject*() const { return pointer_; }
  PyObject* release() { return std::exchange(pointer_, nullptr); }

 private:
  PyObject* pointer_ = nullptr;
};

class WithGil {
 public:
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

class WithoutGil {
 public:
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }  // at exit, this unwinds a daemon thread

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// An owned reference that any thread may drop.
using SharedObject = std::shared_ptr<PyObject>;

inline SharedObject shared(PyObject* object) {
  auto drop = [](PyObject* owned) {
    if (!Py_IsInitialized()) return;
    WithGil gil;
    Py_DECREF(owned);
  };
  return {Py_NewRef(object), drop};
}

// An exception on its way from one holder of the GIL to another.
class RaisedInPython {
 public:
  RaisedInPython() { PyErr_Fetch(&type_, &value_, &traceback_); }
  void restore() const { PyErr_Restore(type_, value_, traceback_); }

 private:
  PyObject* type_;
  PyObject* value_;
  PyObject* traceback_;
};

// For code that does not know whether it holds the GIL.
template <class Work>
auto in_python(Work work) {
  WithGil gil;
  try {
    return work();
  } catch (PythonError) {
    throw RaisedInPython();
  }
}

// For a function that Python calls.
template <class Work>
PyObject* for_python(Work work) {
  try {
    return work().release();
  } catch (PythonError) {
  } catch (const RaisedInPython& error) {
    error.restore();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

inline Object none() { return Object(Py_NewRef(Py_None)); }

inline Object to_python(PyObject* object) { return Object(Py_NewRef(object)); }
inline Object to_python(int64_t number) { return Object(PyLong_FromLongLong(number)); }
inline Object to_python(const at::Tensor& tensor) { return Object(THPVariable_Wrap(tensor)); }
inline Object to_python(std::string_view text) { return Object(PyUnicode_FromStringAndSize(text.data(), text.size())); }

template <class Item>
Object to_python(c10::ArrayRef<Item> items) {
  Object list(PyList_New(items.size()));
  for (size_t at = 0; at < items.size(); ++at) PyList_SetItem(list, at, to_python(items[at]).release());
  return list;
}

template <class... Arguments>
Object call_python(PyObject* function, const Arguments&... arguments) {
  return Object(PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(to_python(arguments))..., nullptr));
}

template <class... Items>
Object tuple_of(const Items&... items) {
  return Object(PyTuple_Pack(sizeof...(items), static_cast<PyObject*>(to_python(items))...));
}

// `read` converts an object to the type of its target. A struct's fields are attributes of the same names.

template <std::integral Integer>
void read(PyObject* object, Integer& target) {
  target = Integer(PyLong_AsLongLong(object));
  if (PyErr_Occurred()) throw PythonError();
}

// The reference is never given up.
inline void read(PyObject* object, PyObject*& target) { target = Py_NewRef(object); }

inline void read(PyObject* object, at::ScalarType& target) {
  target = reinterpret_cast<THPDtype*>(object)->scalar_type;
}

inline void read(PyObject* object, std::string_view& target) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) throw PythonError();
  target = {text, size_t(size)};
}

inline void read(PyObject* object, std::string& target) {
  std::string_view text;
  read(object, text);
  target = text;
}

template <class Item>
void read(PyObject* object, std::vector<Item>& target);

template <class Item>
void read(PyObject* object, std::optional<Item>& target) {
  if (object != Py_None) read(object, target.emplace());
}

template <class Item>
void read(PyObject* object, std::vector<Item>& target) {
  Object items(PySequence_Tuple(object));
  target.resize(PyTuple_Size(items));
  for (size_t at = 0; at < target.size(); ++at) read(PyTuple_GetItem(items, at), target[at]);
}

// From bytes, as `struct` packs them.
template <class Item>
void read_packed_field(PyObject* object, const char* name, std::vector<Item>& target) {
  Object field(PyObject_GetAttrString(object, name));
  char* bytes = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(field, &bytes, &size)) throw PythonError();
  target.resize(size / sizeof(Item));
  std::copy_n(bytes, target.size() * sizeof(Item), reinterpret_cast<char*>(target.data()));
}

template <class Target>
void read_field(PyObject* object, const char* name, Target& target) {
  read(Object(PyObject_GetAttrString(object, name)), target);
}

template <class Target>
Target from_python(PyObject* object) {
  Target target{};
  read(object, target);
  return target;
}

}  // namespace torch_native
