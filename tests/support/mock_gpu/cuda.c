// Stands for the CUDA driver, the runtime and cuBLAS, in a process that preloads it. Device memory is host
// memory, and kernels are counted but never run. Every function that is not here does nothing and succeeds.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { kGpus = 2, kVersion = 13000, kMultiprocessors = 132, kSharedMemory = 232448, kThreads = 1024 };
static const size_t kMemory = 8ul << 30;

// Python reads and sets these.
struct {
  long launches, triton_launches, waits;
  void (*on_triton_launch)(void* config, void* function, void** parameters);
  const void* read_back;
  size_t read_back_bytes;
} mock;

static __thread int current_gpu;
static __thread bool dry;  // copies and fills are counted, but leave memory alone
void mock_set_dry(bool value) { dry = value; }

static int succeed() { return 0; }
static int give(int* out, int value) { return *out = value, 0; }
static int give_handle(uintptr_t* out) {
  static _Atomic uintptr_t last = 4096;
  return *out = last += 64, 0;
}
static int count_launch() { return ++mock.launches, 0; }
static int count_wait() { return ++mock.waits, 0; }
static int give_version(int* out) { return give(out, kVersion); }
static const char* name_error() { return "an error of the mock GPU"; }

#define SAME_AS(function) __attribute__((alias(#function)))

// The runtime.

int cudaDriverGetVersion() SAME_AS(give_version), cudaRuntimeGetVersion() SAME_AS(give_version);
const char *cudaGetErrorName() SAME_AS(name_error), *cudaGetErrorString() SAME_AS(name_error);
int cudaStreamCreateWithPriority() SAME_AS(give_handle), cudaEventCreateWithFlags() SAME_AS(give_handle);
int cudaStreamSynchronize() SAME_AS(count_wait), cudaDeviceSynchronize() SAME_AS(count_wait);
int cudaLaunchKernel() SAME_AS(count_launch), cudaLaunchKernelExC() SAME_AS(count_launch);
int __cudaLaunchKernel() SAME_AS(count_launch);

int cudaGetDeviceCount(int* out) { return give(out, kGpus); }
int cudaGetDevice(int* out) { return give(out, current_gpu); }
int cudaSetDevice(int gpu) { return give(&current_gpu, gpu); }
int cudaDeviceCanAccessPeer(int* out) { return give(out, 0); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out) { return give(out, 4); }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return give(least, 0) | give(greatest, -5); }
int cudaStreamIsCapturing(void* stream, int* out) { return give(out, cudaStreamCaptureStatusNone); }
int cudaStreamGetCaptureInfo(void* stream, int* out) { return give(out, cudaStreamCaptureStatusNone); }

int cudaGetDeviceProperties(struct cudaDeviceProp* out) {
  const struct cudaDeviceProp h100 = {
      .name = "Mock H100",
      .major = 9,
      .totalGlobalMem = kMemory,
      .l2CacheSize = 50 << 20,
      .multiProcessorCount = kMultiprocessors,
      .warpSize = 32,
      .maxThreadsPerBlock = kThreads,
      .maxThreadsPerMultiProcessor = 2 * kThreads,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {kThreads, kThreads, 64},
      .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
      .regsPerBlock = 1 << 16,
      .regsPerMultiprocessor = 1 << 16,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = kSharedMemory,
      .sharedMemPerMultiprocessor = kSharedMemory + 1024,
  };
  memcpy(out, &h100, offsetof(struct cudaDeviceProp, reserved));  // the caller's may end there
  return 0;
}

// The driver numbers its attributes as the runtime does.
int cudaDeviceGetAttribute(int* out, int attribute) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: return give(out, kMultiprocessors);
    case cudaDevAttrComputeCapabilityMajor: return give(out, 9);
    case cudaDevAttrComputeCapabilityMinor: return give(out, 0);
    case cudaDevAttrMaxGridDimX: return give(out, INT32_MAX);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return give(out, kSharedMemory);
    default: return give(out, kThreads);
  }
}

int cudaFuncGetAttributes(struct cudaFuncAttributes* out) {
  out->ptxVersion = out->binaryVersion = 90;
  out->maxThreadsPerBlock = kThreads, out->numRegs = 32, out->sharedSizeBytes = 0;
  return 0;
}

int cudaMalloc(void** out, size_t bytes) {
  return posix_memalign(out, 512, bytes + !bytes) ? cudaErrorMemoryAllocation : 0;
}
int cudaHostAlloc() SAME_AS(cudaMalloc);
int cudaFree(void* memory) { return free(memory), 0; }
int cudaMemGetInfo(size_t* available, size_t* total) { return *available = *total = kMemory, 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes* out) {
  return out->type = cudaMemoryTypeUnregistered, 0;
}

int cudaMemsetAsync(void* to, int value, size_t bytes) {
  if (!dry) memset(to, value, bytes);
  return count_launch();
}

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind) {
  if (!dry) memmove(to, from, bytes);
  if (dry && kind == cudaMemcpyDeviceToHost) {  // zeros by default: it may be a size that no kernel wrote
    bytes == mock.read_back_bytes ? memcpy(to, mock.read_back, bytes) : memset(to, 0, bytes);
  }
  return count_launch();
}

int cudaGetDriverEntryPoint(const char* name, void** out, unsigned long long flags, int* status) {
  *out = dlsym(RTLD_DEFAULT, name) ?: succeed;
  return status ? give(status, 0) : 0;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** out, int version, long flags, int* status) {
  return cudaGetDriverEntryPoint(name, out, flags, status);
}

// cuBLAS.

int cublasCreate_v2() SAME_AS(give_handle), cublasLtCreate() SAME_AS(give_handle);
int cublasLtMatmul() SAME_AS(count_launch), cublasGemmEx() SAME_AS(count_launch);
int cublasSgemm_v2() SAME_AS(count_launch), cublasSgemmStridedBatched() SAME_AS(count_launch);
int cublasGemmStridedBatchedEx() SAME_AS(count_launch);

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* product, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, void* results, int* found) {
  return give(found, 1);
}

// The driver, which Triton calls.

int cuDriverGetVersion() SAME_AS(give_version), cuCtxGetDevice() SAME_AS(cudaGetDevice);
int cuCtxGetCurrent() SAME_AS(give_handle), cuModuleLoadData() SAME_AS(give_handle);
int cuModuleGetFunction() SAME_AS(give_handle), cuDeviceGet() SAME_AS(give);
int cuDeviceGetAttribute() SAME_AS(cudaDeviceGetAttribute);

int cuGetErrorString(int error, const char** out) { return *out = name_error(), 0; }
int cuFuncGetAttribute(int* out, int attribute) { return give(out, attribute == 0 ? kThreads : 0); }
int cuPointerGetAttribute(uint64_t* out, int attribute, uint64_t address) { return *out = address, 0; }
int cuDevicePrimaryCtxGetState(int gpu, int* flags, int* active) { return give(flags, 0) | give(active, 1); }

int cuLaunchKernelEx(void* config, void* function, void** parameters) {
  ++mock.triton_launches;
  if (mock.on_triton_launch) mock.on_triton_launch(config, function, parameters);
  return count_launch();
}
