// The part of libcuda and libcudart that TVM's CUDA runtime calls. A "cubin" is the path of a library.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <mutex>
#include <string>

#include "emulator.h"

namespace {

struct Function {
  void (*kernel)(void**);
  size_t dynamic_shared_limit = 48 << 10;
};

// The least that any GPU from sm_80 on allows a block.
constexpr int kMostSharedBytes = 99 << 10;
std::mutex device_lock;
thread_local std::string last_error;

CUresult fail(const std::string& why) {
  last_error = why;
  return CUDA_ERROR_LAUNCH_FAILED;
}

bool is_valid(const emulator::Launch& launch, const Function& function) {
  auto [grid, block] = std::pair(launch.grid, launch.block);
  unsigned threads = block.x * block.y * block.z;
  return threads && threads <= emulator::kMostThreads && block.z <= 64 && grid.x && grid.y && grid.z &&
         grid.x < 1u << 31 && grid.y < 1 << 16 && grid.z < 1 << 16 &&
         launch.dynamic_shared_bytes <= function.dynamic_shared_limit;
}

}  // namespace

extern "C" {

int emulator_devices;
uint64_t emulator_bytes_uploaded, emulator_launches, emulator_allocations, emulator_frees, emulator_waits;
uint64_t emulator_accesses_by_lone_blocks;

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  std::lock_guard guard(device_lock);
  emulator_allocations++;
  *pointer = bytes ? emulator::allocate(bytes) : nullptr;
  return *pointer || !bytes ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* pointer) {
  std::lock_guard guard(device_lock);
  emulator_frees++;
  emulator::release(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  std::lock_guard guard(device_lock);
  if (!bytes) return cudaSuccess;
  if (emulator::is_allocated(to, bytes) != (kind != cudaMemcpyDeviceToHost)) return cudaErrorInvalidValue;
  if (emulator::is_allocated(from, bytes) != (kind != cudaMemcpyHostToDevice)) return cudaErrorInvalidValue;
  if (kind == cudaMemcpyHostToDevice) emulator_bytes_uploaded += bytes;
  emulator_waits += kind == cudaMemcpyDeviceToHost;  // To pageable memory, it waits for the stream.
  memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    default: return cudaErrorNotSupported;
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = size_t{4} << 30, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = emulator_devices, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == cudaErrorNotSupported ? "not emulated" : "invalid argument";
}

CUresult cuGetErrorName(CUresult, const char** text) { return *text = last_error.c_str(), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult result, const char** text) { return cuGetErrorName(result, text); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return strncpy(name, "emulator", size), CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule* module, const void* path) {
  *module = static_cast<CUmodule>(dlopen(static_cast<const char*>(path), RTLD_NOW));
  return *module ? CUDA_SUCCESS : fail(dlerror());
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* entry = dlsym(module, (std::string("launch_") + name).c_str());
  if (!entry) return fail(dlerror());
  *function = reinterpret_cast<CUfunction>(new Function{reinterpret_cast<void (*)(void**)>(entry)});
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return fail("not emulated");
  if (value > kMostSharedBytes) return fail("too much shared memory");
  reinterpret_cast<Function*>(function)->dynamic_shared_limit = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments, void**) {
  std::lock_guard guard(device_lock);
  const Function& function = *reinterpret_cast<Function*>(handle);
  emulator::Launch launch{{config->gridDimX, config->gridDimY, config->gridDimZ},
                          {config->blockDimX, config->blockDimY, config->blockDimZ},
                          config->sharedMemBytes, function.kernel, arguments};
  if (!is_valid(launch, function)) return fail("invalid launch configuration");
  emulator_launches++;
  uint64_t before = emulator::global_accesses;
  const char* fault = emulator::run(launch);
  if (launch.grid.x * launch.grid.y * launch.grid.z == 1)
    emulator_accesses_by_lone_blocks += emulator::global_accesses - before;
  return fault ? fail(fault) : CUDA_SUCCESS;
}

// TVM links against these too. Each gets its name by a label, which spares repeating its parameters.
#define NOT_EMULATED(name)             \
  int missing_##name() __asm__(#name); \
  int missing_##name() { return cudaErrorNotSupported; }
NOT_EMULATED(cuTensorMapEncodeTiled) NOT_EMULATED(cudaGetDeviceProperties)
NOT_EMULATED(cudaEventCreate) NOT_EMULATED(cudaEventDestroy) NOT_EMULATED(cudaEventElapsedTime)
NOT_EMULATED(cudaEventRecord) NOT_EMULATED(cudaEventSynchronize) NOT_EMULATED(cudaMemcpyPeerAsync)
NOT_EMULATED(cudaMallocHost) NOT_EMULATED(cudaFreeHost) NOT_EMULATED(cudaGraphDestroy)
NOT_EMULATED(cudaGraphExecDestroy) NOT_EMULATED(cudaGraphInstantiate) NOT_EMULATED(cudaGraphLaunch)
NOT_EMULATED(cudaStreamBeginCapture) NOT_EMULATED(cudaStreamEndCapture) NOT_EMULATED(cudaStreamWaitEvent)
NOT_EMULATED(cudaStreamCreate) NOT_EMULATED(cudaStreamCreateWithFlags) NOT_EMULATED(cudaStreamDestroy)
}
