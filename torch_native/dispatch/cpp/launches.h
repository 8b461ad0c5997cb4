// One launch of a record. `runtime/launcher.py` does the same from Python.

#pragma once

#include "setup.h"

namespace torch_native {

constexpr int kInterpreter = -1;  // in place of a CUDA device's index

// `HEADER` in `ir/configs/parameters.py`.
struct Header {
  int64_t grid;
  int64_t block;
  int64_t cluster;
  int64_t shared_bytes;
  int64_t dependent;
  int64_t grid_y;
};

struct Launch {
  size_t block_words;
  std::vector<size_t> operand_words;  // each holds a position among the operands: inputs, outputs, scalars, scratch

  size_t word_count() const { return sizeof(Header) / sizeof(int64_t) + block_words; }

  // `words` are the header and the parameter block.
  void run(Address kernel, const int64_t* words, c10::ArrayRef<uint64_t> operands, int device, void* stream) const {
    const auto& header = *reinterpret_cast<const Header*>(words);
    c10::SmallVector<uint64_t, 64> block(words + word_count() - block_words, words + word_count());
    for (auto at : operand_words) block[at] = operands[block[at]];
    void* parameter = block.data();

    LaunchAttribute attributes[2];
    uint32_t count = 0;
    if (header.cluster > 1) attributes[count++] = {LaunchAttribute::kCluster, {uint32_t(header.cluster), 1, 1}};
    if (header.dependent) attributes[count++] = {LaunchAttribute::kDependent, {1}};
    LaunchConfig config = {
        .grid = {uint32_t(header.grid / header.grid_y), uint32_t(header.grid_y), 1},
        .block = {uint32_t(header.block), 1, 1},
        .shared_bytes = uint32_t(header.shared_bytes),
        .stream = stream,
        .attributes = attributes,
        .attribute_count = count,
    };

    auto launch = device == kInterpreter ? LaunchFunction(setup.interpreter_launch) : cuda.launch;
    while (int status = launch(&config, reinterpret_cast<void*>(kernel), &parameter, nullptr)) {
      in_python([&] { call_python(setup.recover, int64_t(status), int64_t(device)); });
    }
  }
};

inline void read(PyObject* object, Launch& launch) {
  read_field(object, "block_words", launch.block_words);
  read_field(object, "operand_words", launch.operand_words);
}

}  // namespace torch_native
