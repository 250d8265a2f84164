#include "cuda/launcher.cuh"

// Counting devices creates no context, but fails if the driver is older than the runtime linked in here.
const char* vitfast::cuda::driver_problem() {
  int devices;
  const cudaError_t error = cudaGetDeviceCount(&devices);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
