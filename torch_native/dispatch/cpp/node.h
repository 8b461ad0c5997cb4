// The node in autograd's graph of a replayed call. Its backward pass is a replayed call too. `nodes.py` describes it.

#pragma once

#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "asking.h"
#include "snapshot.h"

namespace torch_native {

namespace autograd = torch::autograd;
namespace compiled_autograd = torch::dynamo::autograd;
using autograd::variable_list;

// A pullback, with the numbers of one forward call.
class BackwardPass {
 public:
  std::shared_ptr<const Decision> forward;
  SharedObject owner;  // of the pullback, if it has one
  c10::SmallVector<c10::IValue, 4> numbers;

  BackwardPass(const Record& record, SharedObject keyed) : forward(record.decision), owner(std::move(keyed)) {
    auto word = record.words.end() - layout().are_floats.size();
    for (bool is_float : layout().are_floats) {
      numbers.push_back(is_float ? c10::IValue(std::bit_cast<double>(*word)) : c10::IValue(*word));
      ++word;
    }
  }

  const NodeLayout& layout() const { return *forward->node; }

  variable_list operator()(at::TensorList gradients, at::TensorList saved) const {
    Entry& entry = *layout().backward;
    Call call(&entry);
    call.add_serial(layout().serial);
    call.add(gradients);
    call.add(saved);
    for (const auto& number : numbers) call.add(number);

    Tensors results;
    auto ask = [&] {
      return answer_or_results(entry, entry.decide(call, arguments(gradients, saved), Object(PyDict_New())), results);
    };
    try {
      RecordPointer record = entry.record_for(call, [&] { return in_python(ask); });
      if (record) results = record->results_among(record->run(call, false), call);
    } catch (const RaisedInPython& exception) {
      throw_through_torch(exception);
    }
    return {std::make_move_iterator(results.begin()), std::make_move_iterator(results.end())};
  }

 private:
  Object arguments(at::TensorList gradients, at::TensorList saved) const {
    Object listed(PyList_New(0));
    for (const auto& number : numbers) {
      PyList_Append(listed, number.isInt() ? to_python(number.toInt()) : Object(PyFloat_FromDouble(number.toDouble())));
    }
    return tuple_of(layout().pullback, gradients, saved, listed);
  }
};

class ReplayedNode final : public autograd::Node {
 public:
  ReplayedNode(BackwardPass pass, autograd::edge_list edges) : Node(std::move(edges)), pass_(std::move(pass)) {
    saved_.reserve(pass_.layout().saved_inputs.size() + pass_.layout().saved_outputs.size());
  }

  // Inputs are saved before the forward call runs, so that an error leaves all tensors intact.
  void save_inputs(const Call& call) {
    for (const auto& place : pass_.layout().saved_inputs) {
      const at::Tensor& tensor = *call.tensors[place.position];
      bool is_parameter = std::count(call.parameters.begin(), call.parameters.end(), &tensor);
      saved_.emplace_back(place.is_snapshot ? snapshot(tensor, is_parameter) : tensor, false);
    }
  }

  void adopt_outputs(at::TensorList outputs) {
    for (auto number : pass_.layout().outputs) {
      autograd::impl::set_gradient_edge(outputs[number], {getptr(), add_input_metadata(outputs[number])});
    }
    for (const auto& place : pass_.layout().saved_outputs) {
      const at::Tensor& tensor = outputs[place.position];
      saved_.emplace_back(place.is_snapshot ? snapshot(tensor, false) : tensor, true);
    }
  }

  std::string name() const override { return "torch_native::" + pass_.layout().name; }

  void release_variables() override {
    std::lock_guard lock(mutex_);
    for (auto& each : saved_) each.reset_data();
  }

  // To compiled autograd the pass is an opaque function of the gradients and the saved tensors.
  void compiled_args(compiled_autograd::CompiledNodeArgs& key) const override {
    key.collect(pass_.layout().serial);
    for (const auto& number : pass_.numbers) {
      key.collect(number.isInt() ? number.toInt() : std::bit_cast<int64_t>(number.toDouble()));
    }
    key.collect(saved_, true);
  }

  variable_list apply_with_saved(const variable_list& gradients, compiled_autograd::SwapSavedVariables& swap) override {
    auto function = [pass = pass_](const variable_list& received, const std::vector<c10::IValue>& values) {
      variable_list saved;
      for (const auto& value : values) saved.push_back(value.toTensor());
      return pass(received, saved);
    };
    using Metadata = compiled_autograd::IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>;
    c10::IValue results = Metadata::pack(compiled_autograd::get_input_metadata(next_edges()));
    std::vector<at::TypePtr> types(saved_.size(), at::TensorType::get());
    const auto& compiler = compiled_autograd::getPyCompilerInterface();

    swap.before(saved_);
    Tensors saved = unpack();
    auto bound = compiler->bind_function(swap.get_py_compiler(), "ReplayedNode", function, types, true, false);
    variable_list found = compiler->call_function(swap.get_py_compiler(), "apply_functional", bound, gradients,
                                                  std::vector<c10::IValue>(saved.begin(), saved.end()), results);
    swap.after(saved_);
    return found;
  }

 private:
  BackwardPass pass_;
  std::vector<autograd::SavedVariable> saved_;

  variable_list apply(variable_list&& gradients) override { return pass_(gradients, unpack()); }

  Tensors unpack() {
    std::lock_guard lock(mutex_);
    Tensors found;
    for (const auto& each : saved_) found.push_back(each.unpack(getptr()));
    return found;
  }
};

// Versions of torch differ in how they own a node, and in whether they have hooks for a new one.
template <class Node>
auto owned(Node* node) {
  if constexpr (std::derived_from<Node, c10::intrusive_ptr_target>) {
    return c10::intrusive_ptr<Node>(std::unique_ptr<Node>(node));
  } else {
    return std::shared_ptr<Node>(node, [](Node* own) { deleteNode(own); });
  }
}

inline void announce(auto& node) {
  if constexpr (requires { fire_node_creation_hooks(node.getptr()); }) fire_node_creation_hooks(node.getptr());
}

// Returns the call's results, with their node if it has one. `keyed` is that argument of the call, for the node to own.
inline Tensors replay(const Record& record, const Call& call, bool bumps_versions, SharedObject keyed) {
  if (!record.decision->node) return record.results_among(record.run(call, bumps_versions), call);
  autograd::edge_list edges;
  for (auto position : record.decision->node->inputs) {
    edges.push_back(position ? autograd::impl::gradient_edge(*call.tensors[*position]) : autograd::Edge());
  }
  auto node = owned(new ReplayedNode(BackwardPass(record, std::move(keyed)), std::move(edges)));
  node->save_inputs(call);
  Tensors outputs = record.run(call, bumps_versions);
  for (auto number : record.decision->node->aliased_outputs) outputs.push_back(outputs[number].tensor_data());
  for (auto position : record.decision->node->aliased_inputs) outputs.push_back(call.tensors[position]->tensor_data());
  node->adopt_outputs(outputs);
  announce(*node);
  return record.results_among(outputs, call);
}

}  // namespace torch_native
