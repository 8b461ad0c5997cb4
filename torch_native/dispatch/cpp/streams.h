// What the extension asks about CUDA streams. Python hands it these functions, so that it needs no CUDA header.

#pragma once

#include <c10/util/Exception.h>

#include <cstdint>

namespace torch_native {

struct StreamFunctions {
  int (*current_stream)(int32_t, void**);  // aoti_torch_get_current_cuda_stream
  int (*capture_status)(void*, int*);      // cuStreamIsCapturing
  int (*stream_context)(void*, void**);    // cuStreamGetCtx
  int (*context_id)(void*, int64_t*);      // cuCtxGetId
};

inline StreamFunctions stream_functions;

inline void* current_stream(int device) {
  void* stream = nullptr;
  TORCH_CHECK(!stream_functions.current_stream(device, &stream), "torch_native found no current stream");
  return stream;
}

inline bool is_capturing(int device) {
  int status = 0;
  stream_functions.capture_status(current_stream(device), &status);
  return status;
}

// The context that a launch would run in, as `contexts.current_context` has it.
inline int64_t current_context(int device) {
  void* context = nullptr;
  int64_t id = 0;
  if (!stream_functions.stream_context(current_stream(device), &context)) stream_functions.context_id(context, &id);
  return id;
}

}  // namespace torch_native
