// The functions of CUDA's runtime whose structures only its header describes.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>

#include "card.h"

namespace {
// Those of an RTX 3060, from which PyTorch chooses its dtypes and kernels.
constexpr int kMajor = 8;
constexpr int kMinor = 6;
constexpr int kMultiprocessors = 28;
}  // namespace

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "Simulated card");
  properties->totalGlobalMem = card_size_bytes();
  properties->major = kMajor;
  properties->minor = kMinor;
  properties->multiProcessorCount = kMultiprocessors;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 1536;
  properties->sharedMemPerBlock = 48 << 10;
  properties->unifiedAddressing = 1;
  properties->canMapHostMemory = 1;
  properties->pciBusID = 1 + device;
  properties->uuid.bytes[0] = 1 + device;
  std::ranges::fill(properties->maxThreadsDim, 1024);
  std::ranges::fill(properties->maxGridSize, 65535);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = kMajor; break;
    case cudaDevAttrComputeCapabilityMinor: *value = kMinor; break;
    case cudaDevAttrMultiProcessorCount: *value = kMultiprocessors; break;
    default: *value = 0;  // Optional features read as absent.
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  std::snprintf(text, length, "0000:%02x:00.0", 1 + device);
  return cudaSuccess;
}
