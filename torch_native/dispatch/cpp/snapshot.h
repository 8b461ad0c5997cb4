// A snapshot keeps the values that a tensor has now, and costs no memory until something writes to that tensor.
//
// Torch's own copy-on-write clone moves the tensor that is written to. A CUDA graph that holds its address would then
// read stale memory. Here the snapshot moves, and the copy is made on the writer's stream, so it can be captured.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <mutex>

#include "setup.h"

namespace torch_native {

// The memory of a source storage, for as long as a snapshot shares it. The snapshot's storage owns the loan.
//
// Meanwhile the source has a placeholder with the same address, and the loan is its allocator. Before a write, torch
// has a watched storage allocate new memory. The loan answers that with the old, and gives the snapshot a copy.
class Loan final : public c10::Allocator {
 public:
  // Empty if the memory is not torch's own to lend.
  static c10::Storage snapshot_of(const c10::Storage& source) {
    std::lock_guard lock(mutex_);
    if (auto* loan = dynamic_cast<Loan*>(source.allocator())) {
      return loan->is_open() ? c10::Storage(loan->snapshot_.lock()) : c10::Storage();
    }
    if (!source.resizable() || !source.nbytes()) return {};
    if (!c10::impl::cow::has_simple_data_ptr(*source.unsafeGetStorageImpl())) return {};
    auto snapshot = storage_at(c10::DataPtr(nullptr, source.device()), source.nbytes());
    (new Loan(source, snapshot))->point_to_memory(snapshot);
    return snapshot;
  }

  // Torch calls this for a write, and for a resize. Either ends the loan.
  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(mutex_);
    c10::DeviceGuard guard(stream_.device());
    c10::DataPtr answer = allocator_->allocate(bytes);
    if (is_open() && bytes == source_.nbytes()) {
      copy_memory_to(answer, bytes);
      std::swap(answer, memory_);
      point_to_memory(c10::Storage(snapshot_.lock()));
    }
    close();
    return answer;
  }

  void copy_data(void*, const void*, size_t) const override {}  // the source got its old memory back

  // Torch asks this before it makes a copy-on-write clone of its own, which needs the real memory.
  bool is_simple_data_ptr(const c10::DataPtr&) const override {
    c10::Storage source = source_;
    source.mutable_data();
    return allocator_->is_simple_data_ptr(source.data_ptr());
  }

  ~Loan() override {
    std::lock_guard lock(mutex_);
    if (is_open()) source_.set_data_ptr_noswap(std::move(memory_));
    close();
  }

 private:
  static inline auto& mutex_ = *new std::recursive_mutex;
  c10::Storage source_;  // empty once the loan is closed
  c10::weak_intrusive_ptr<c10::StorageImpl> snapshot_;
  c10::Allocator* allocator_;  // the source's own
  c10::DataPtr memory_;        // what the snapshot reads
  c10::Stream stream_;         // on which it does

  Loan(const c10::Storage& source, const c10::Storage& snapshot)
      : source_(source),
        snapshot_(snapshot.getWeakStorageImpl()),
        allocator_(source.allocator()),
        memory_(std::move(source.mutable_data_ptr())),
        stream_(c10::impl::VirtualGuardImpl(memory_.device().type()).getStream(memory_.device())) {
    source_.unsafeGetStorageImpl()->set_allocator(this);
    watch_source();
  }

  // A source that was resized to nothing has left the memory to the snapshot.
  bool is_open() const { return source_ && source_.data() == memory_.get(); }

  void close() {
    if (!source_) return;
    stop_watching_source();
    source_.unsafeGetStorageImpl()->set_allocator(allocator_);
    source_ = c10::Storage();
  }

  void point_to_memory(const c10::Storage& snapshot) {
    if (!snapshot) return;  // another thread is freeing it
    auto destroy = [](void* loan) { delete static_cast<Loan*>(loan); };
    snapshot.mutable_data_ptr().release_context();
    snapshot.set_data_ptr_noswap(c10::DataPtr(memory_.get(), this, destroy, memory_.device()));
  }

  void copy_memory_to(const c10::DataPtr& target, size_t bytes) const {
    at::Tensor copy = bytes_at(target, bytes);
    at::native::copy_(copy, bytes_at(memory_, bytes));
    c10::impl::VirtualGuardImpl streams(stream_.device_type());
    c10::Stream writer = streams.getStream(stream_.device());
    if (writer == stream_ || is_capturing(stream_.device_index())) return;
    c10::Event copied(stream_.device_type());
    copied.record(writer);
    copied.block(stream_);
    streams.recordDataPtrOnStream(target, stream_);
  }

  static c10::Storage storage_at(c10::DataPtr memory, size_t bytes) {
    return c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(memory));
  }

  static at::Tensor bytes_at(const c10::DataPtr& memory, size_t bytes) {
    c10::DispatchKeySet keys(memory.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    auto storage = storage_at(c10::DataPtr(memory.get(), memory.device()), bytes);
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, caffe2::TypeMeta::Make<uint8_t>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({int64_t(bytes)});
    return tensor;
  }

#if __has_include(<c10/core/StorageMaterializer.h>)
  void watch_source() {
    source_.set_data_ptr_noswap(c10::DataPtr(memory_.get(), memory_.device()));
    source_.unsafeGetStorageImpl()->set_materializer(
        [](c10::StorageImpl* source) { source->set_data_ptr_noswap(source->allocator()->allocate(source->nbytes())); });
  }

  void stop_watching_source() { source_.unsafeGetStorageImpl()->clear_materializer(); }
#else
  // Older versions of torch watch only a copy-on-write storage that has other owners. So all placeholders share one
  // count of owners, which never runs out, even though a write that finds no memory is counted off twice.
  void watch_source() {
    namespace cow = c10::impl::cow;
    static auto* owners = new cow::COWDeleterContext({nullptr, c10::detail::deleteNothing});
    owners->increment_refcount();
    owners->increment_refcount();
    source_.set_data_ptr_noswap(c10::DataPtr(memory_.get(), owners, cow::cow_deleter, memory_.device()));
  }

  void stop_watching_source() {}
#endif
};

// Threads may share a weight. And it may lie in a large buffer that is freed until backward, as FSDP's is.
inline bool is_better_copied(const at::Tensor& tensor, bool is_parameter) {
  bool is_weight = is_parameter || 2 * tensor.nbytes() < tensor.storage().nbytes();
  return tensor.is_inference() || (is_weight && tensor.nbytes() <= setup.copied_snapshot_bytes);
}

// It has a version of its own, and passes gradients on to the tensor.
inline at::Tensor snapshot(const at::Tensor& tensor, bool is_parameter) {
  c10::Storage storage = is_better_copied(tensor, is_parameter) ? c10::Storage() : Loan::snapshot_of(tensor.storage());
  if (!storage) return tensor.clone();
  at::Tensor alias(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(c10::VariableVersion(0), true));
  alias.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  if (tensor.requires_grad()) {
    torch::autograd::impl::set_gradient_edge(alias, torch::autograd::impl::gradient_edge(tensor));
  }
  return alias;
}

}  // namespace torch_native
