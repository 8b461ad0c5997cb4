// Replays calls that Python has decided before. On a miss, Python (`replay.py`) supplies a record, or serves the call
// itself. Nothing here knows an op.
//
// This file is the extension's interface. Its headers each have one job, and are compiled with it as one unit.

#include <pthread.h>

#include "override.h"
#include "snapshot.h"

namespace {

using namespace torch_native;
using std::optional, std::string, std::vector;

using Allocation = std::tuple<vector<int64_t>, vector<int64_t>, at::ScalarType>;
using LoadedLaunch = std::tuple<Address, vector<size_t>, std::string_view>;

RecordPointer refusal(Address tally, string reason, bool is_kept) {
  auto record = std::make_shared<Record>();
  record->tally = tally;
  record->refusal = std::move(reason);
  record->is_kept = is_kept;
  return record;
}

RecordPointer detour() {
  auto record = std::make_shared<Record>();
  record->is_detour = true;
  return record;
}

// For each allocation, `given` has the position of the call's tensor that takes its place, if one does.
RecordPointer record_of_plan(Address tally, int device, vector<size_t> inputs, vector<optional<size_t>> given,
                             vector<Allocation> allocations, vector<uint64_t> scalars, vector<int64_t> scratch,
                             vector<LoadedLaunch> launches, vector<optional<size_t>> results) {
  auto record = std::make_shared<Record>();
  record->tally = tally;
  record->device = device;
  record->inputs = std::move(inputs);
  record->scalars = std::move(scalars);
  record->scratch = std::move(scratch);
  record->results = std::move(results);
  for (size_t number = 0; number < allocations.size(); ++number) {
    auto& [shape, strides, dtype] = allocations[number];
    record->outputs.push_back({std::move(shape), std::move(strides), dtype, given.at(number)});
  }
  for (auto& [function, operand_words, block] : launches) {
    vector<uint64_t> words(block.size() / sizeof(uint64_t));
    std::memcpy(words.data(), block.data(), block.size());
    record->launches.push_back({function, std::move(operand_words), std::move(words)});
  }
  return record;
}

py::object function_of(Entry& entry) {
  static PyMethodDef method = {"call", PyCFunction(reinterpret_cast<void*>(call_entry)), METH_FASTCALL, nullptr};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, py::capsule(&entry).ptr()));
}

void set_up(std::array<Address, 4> for_streams, py::object interpreter, vector<string> lenient, size_t record_bytes) {
  stream_functions = std::bit_cast<StreamFunctions>(for_streams);
  setup = new Setup{interpreter, lenient, record_bytes};
}

void set_override(const string& name, const string& variant, const string& key, Entry* entry) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), variant.c_str());
  if (key == "CPU") Override<DispatchKey::CPU>::set(op, entry);
  if (key == "CUDA") Override<DispatchKey::CUDA>::set(op, entry);
  if (key == "AutogradCPU") Override<DispatchKey::AutogradCPU>::set(op, entry);
  if (key == "AutogradCUDA") Override<DispatchKey::AutogradCUDA>::set(op, entry);
  if (key == "AutocastCUDA") Override<DispatchKey::AutocastCUDA>::set(op, entry);
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  auto lock = [] { records.mutex.lock(); };
  auto unlock = [] { records.mutex.unlock(); };
  pthread_atfork(lock, unlock, unlock);

  py::class_<Record, RecordPointer> record(module, "Record", py::module_local());
  py::class_<Patience, std::shared_ptr<Patience>>(module, "Patience", py::module_local())
      .def(py::init<size_t, size_t, size_t, RecordPointer>());
  py::class_<Entry, std::unique_ptr<Entry, py::nodelete>>(module, "Entry", py::module_local())
      .def(py::init<py::object, py::object, py::object, py::object, py::object, optional<string>, bool, bool,
                    std::shared_ptr<Patience>>(),
           py::arg("on_miss"), py::arg("reference"), py::arg("detour"), py::arg("result_type"), py::arg("on_strict"),
           py::arg("event"), py::arg("bumps_versions"), py::arg("returns_list"), py::arg("patience"))
      .def_property_readonly("call", function_of);

  module.def("set_up", set_up);
  module.def("refusal", refusal);
  module.def("detour", detour);
  module.def("record", record_of_plan);
  module.def("override", set_override, py::call_guard<py::gil_scoped_release>());
  module.def("snapshot", snapshot);
  module.def("hurry", [](int change) { Patience::hurried += change; });
  module.def("forget", [] { records.forget(); });
  module.def("record_bytes", [] { return records.bytes(); });
}
