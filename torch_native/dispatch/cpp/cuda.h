// What the extension needs of CUDA. Python hands it these functions, so that it needs no CUDA header.

#pragma once

#include <c10/util/Exception.h>

#include <cstdint>

namespace torch_native {

struct LaunchAttribute {  // CUlaunchAttribute
  enum Id : uint64_t { kCluster = 4, kDependent = 6 } id;
  uint32_t value[16];
};

struct LaunchConfig {  // CUlaunchConfig
  uint32_t grid[3];
  uint32_t block[3];
  uint32_t shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  uint32_t attribute_count;
};

using LaunchFunction = int (*)(const LaunchConfig*, void* kernel, void** parameters, void** extra);

struct CudaFunctions {
  int (*current_stream)(int32_t, void**);  // aoti_torch_get_current_cuda_stream
  int (*capture_status)(void*, int*);      // cuStreamIsCapturing
  int (*stream_context)(void*, void**);    // cuStreamGetCtx
  int (*context_id)(void*, int64_t*);      // cuCtxGetId
  LaunchFunction launch;                   // cuLaunchKernelEx
};

inline CudaFunctions cuda;

inline void* current_stream(int device) {
  void* stream = nullptr;
  TORCH_CHECK(!cuda.current_stream(device, &stream), "torch_native found no current stream");
  return stream;
}

inline bool is_capturing(int device) {
  int status = 0;
  cuda.capture_status(current_stream(device), &status);
  return status;
}

// The context that a launch would run in, as `contexts.current_context` has it.
inline int64_t current_context(int device) {
  void* context = nullptr;
  int64_t id = 0;
  if (!cuda.stream_context(current_stream(device), &context)) cuda.context_id(context, &id);
  return id;
}

}  // namespace torch_native
