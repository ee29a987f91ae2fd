// A test double of the CUDA driver API, as far as PyCUDA uses it: one device, whose memory is the
// heap and whose kernels run on the emulator. It is as strict about contexts as the real one.
//
// PSISTATS_DOUBLE_BYTES is the size of the device; 0 means that there is none.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

struct CUctx_st {};

namespace {

using Kernel = int (*)(const unsigned* shape, const void* job, size_t bytes);

CUctx_st primary;
thread_local std::vector<CUcontext> contexts;
std::map<CUdeviceptr, size_t> allocations;
size_t used;
std::mutex mutex;

size_t capacity() {
  const char* bytes = getenv("PSISTATS_DOUBLE_BYTES");
  return bytes ? atoll(bytes) : 1 << 30;
}

bool is_allocated(CUdeviceptr pointer, size_t bytes) {
  auto found = allocations.upper_bound(pointer);
  if (found == allocations.begin()) return false;
  --found;
  return pointer + bytes <= found->first + found->second;
}

template <class T>
CUresult answer(T* target, T value) {
  *target = value;
  return CUDA_SUCCESS;
}

}  // namespace

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define IN_CONTEXT                             \
  REQUIRE(!contexts.empty(), INVALID_CONTEXT); \
  const std::lock_guard<std::mutex> lock(mutex)

extern "C" {

// For the tests.
size_t double_used_bytes() { return used; }
size_t double_context_depth() { return contexts.size(); }

CUresult cuInit(unsigned) { return capacity() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) {
  return answer(text, "the double refuses");
}
CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int number) { return answer(device, number); }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  snprintf(name, size, "driver double (not a GPU)");
  return CUDA_SUCCESS;
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) {
  *major = 9;
  return answer(minor, 0);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, NOT_SUPPORTED);
  return answer(value, 1);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return answer(context, &primary);
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  IN_CONTEXT;
  if (context) *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  IN_CONTEXT;
  return answer(device, 0);
}

CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(bytes, INVALID_VALUE);
  REQUIRE(used + bytes <= capacity(), OUT_OF_MEMORY);
  *pointer = CUdeviceptr(memset(malloc(bytes), 0xff, bytes));  // NaN
  used += allocations[*pointer] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
  IN_CONTEXT;
  REQUIRE(allocations.count(pointer), INVALID_VALUE);
  used -= allocations.extract(pointer).mapped();
  free(reinterpret_cast<void*>(pointer));
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(is_allocated(target, bytes), INVALID_VALUE);
  memcpy(reinterpret_cast<void*>(target), source, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(is_allocated(source, bytes), INVALID_VALUE);
  memcpy(target, reinterpret_cast<void*>(source), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8(CUdeviceptr target, unsigned char value, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(is_allocated(target, bytes), INVALID_VALUE);
  memset(reinterpret_cast<void*>(target), value, bytes);
  return CUDA_SUCCESS;
}

// The image is what the stand-in for nvcc wrote: the path of an emulator build.
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  IN_CONTEXT;
  for (unsigned i = 0; i < count; ++i)
    if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
        options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
      values[i] = nullptr;
  *module = CUmodule(dlopen(static_cast<const char*>(image), RTLD_NOW));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  *function = CUfunction(dlsym(module, (std::string("emulate_") + name).c_str()));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned, CUstream,
                        void** arguments, void** extra) {
  IN_CONTEXT;
  REQUIRE(!arguments && extra && grid_z * block_y * block_z == 1, NOT_SUPPORTED);
  const void* job = nullptr;
  size_t bytes = 0;
  for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) job = extra[1];
    if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) bytes = *static_cast<size_t*>(extra[1]);
  }
  const unsigned shape[] = {grid_x, grid_y, block_x, 0};
  return Kernel(function)(shape, job, bytes) ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

}  // extern "C"
