// A test double of the CUDA driver API, as far as psistats and PyCUDA use it: two devices, whose
// memory is the heap and whose kernels run on the emulator. It is as strict about contexts as the
// real one. Variables whose names start with PSISTATS_DOUBLE_ change it:
//
//   BYTES    the memory of the devices together; 0 means that there are none
//   VERSION  the newest CUDA that it supports
//   INIT     the status that starting it returns
//   TAKEN    a device that another process holds exclusively
//   RATIO    how many times faster float32 is than float64
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

struct CUctx_st {
  CUdevice device;
  std::vector<std::function<void()>> queued;  // on other streams, until someone waits
};

struct CUmod_st {
  CUcontext context;
  void* library;
};

struct CUfunc_st {
  CUcontext context;
  int (*run)(const unsigned* shape, const void* job, size_t bytes);
};

namespace {

struct Allocation {
  size_t bytes;
  CUcontext context;
};

CUctx_st primaries[] = {{0}, {1}};
thread_local std::vector<CUcontext> contexts;
std::map<CUdeviceptr, Allocation> allocations;
size_t used, allocated, waits;
std::mutex mutex;

long long setting(const std::string& name, long long usual) {
  const char* text = getenv(("PSISTATS_DOUBLE_" + name).c_str());
  return text ? atoll(text) : usual;
}

size_t capacity() { return setting("BYTES", 1 << 30); }

CUcontext owner(CUdeviceptr pointer, size_t bytes = 1) {
  auto found = allocations.upper_bound(pointer);
  if (found == allocations.begin()) return nullptr;
  --found;
  return pointer + bytes <= found->first + found->second.bytes ? found->second.context : nullptr;
}

bool is_reachable(CUdeviceptr pointer, size_t bytes = 1) {
  const CUcontext context = owner(pointer, bytes);
  return context && context->device == contexts.back()->device;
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
size_t double_allocations() { return allocated; }
size_t double_waits() { return waits; }
size_t double_context_depth() { return contexts.size(); }

// A copy on a stream of its own, which is as late as it may be.
CUresult double_copy_later(void* target, const void* source, size_t bytes) {
  IN_CONTEXT;
  contexts.back()->queued.push_back([=] { memcpy(target, source, bytes); });
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
  return capacity() ? CUresult(setting("INIT", 0)) : CUDA_ERROR_NO_DEVICE;
}
CUresult cuDriverGetVersion(int* version) {
  return answer<int>(version, setting("VERSION", CUDA_VERSION));
}
CUresult cuGetErrorString(CUresult, const char** text) {
  return answer(text, "the double refuses");
}
CUresult cuDeviceGetCount(int* count) { return answer(count, 2); }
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
  const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 1},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'500'000},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO, setting("RATIO", 2)},
      // A GPUArray asks for these.
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152},
  };
  REQUIRE(values.count(attribute), NOT_SUPPORTED);
  return answer(value, values.at(attribute));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  REQUIRE(device != setting("TAKEN", -1), DEVICE_UNAVAILABLE);
  return answer(context, &primaries[device]);
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) {
  return cuCtxPushCurrent(*context = new CUctx_st{device});
}

CUresult cuCtxDetach(CUcontext) { return cuCtxSetCurrent(nullptr); }

CUresult cuCtxPopCurrent(CUcontext* context) {
  IN_CONTEXT;
  if (context) *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return answer(context, contexts.empty() ? nullptr : contexts.back());
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!contexts.empty()) contexts.pop_back();
  return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  IN_CONTEXT;
  return answer(device, contexts.back()->device);
}

CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  ++waits;
  for (const auto& work : std::exchange(contexts.back()->queued, {})) work();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(bytes, INVALID_VALUE);
  REQUIRE(used + bytes <= capacity(), OUT_OF_MEMORY);
  *pointer = CUdeviceptr(memset(malloc(bytes), 0xff, bytes));  // NaN
  allocations[*pointer] = {bytes, contexts.back()};
  used += bytes;
  ++allocated;
  return CUDA_SUCCESS;
}

// Like the real one, it need not wait for anything.
CUresult cuMemFree(CUdeviceptr pointer) {
  IN_CONTEXT;
  REQUIRE(allocations.count(pointer), INVALID_VALUE);
  const size_t bytes = allocations.extract(pointer).mapped().bytes;
  used -= bytes;
  free(memset(reinterpret_cast<void*>(pointer), 0xff, bytes));
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr pointer) {
  IN_CONTEXT;
  REQUIRE(count == 1 && *attributes == CU_POINTER_ATTRIBUTE_CONTEXT, NOT_SUPPORTED);
  return answer(static_cast<CUcontext*>(*answers), owner(pointer));
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  IN_CONTEXT;
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER, NOT_SUPPORTED);
  REQUIRE(is_reachable(pointer), INVALID_VALUE);
  return answer(static_cast<CUdeviceptr*>(value), pointer);
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(is_reachable(target, bytes), INVALID_VALUE);
  memcpy(reinterpret_cast<void*>(target), source, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(is_reachable(source, bytes), INVALID_VALUE);
  memcpy(target, reinterpret_cast<void*>(source), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8(CUdeviceptr target, unsigned char value, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(is_reachable(target, bytes), INVALID_VALUE);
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
  *module = new CUmod_st{contexts.back(), dlopen(static_cast<const char*>(image), RTLD_NOW)};
  return (*module)->library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  void* entry = dlsym(module->library, (std::string("emulate_") + name).c_str());
  *function = new CUfunc_st{module->context, decltype(CUfunc_st::run)(entry)};
  return entry ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned, CUstream,
                        void** arguments, void** extra) {
  IN_CONTEXT;
  REQUIRE(function->context == contexts.back(), INVALID_HANDLE);
  REQUIRE(!arguments && extra && grid_z * block_y * block_z == 1, NOT_SUPPORTED);
  const void* job = nullptr;
  size_t bytes = 0;
  for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) job = extra[1];
    if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) bytes = *static_cast<size_t*>(extra[1]);
  }
  const unsigned shape[] = {grid_x, grid_y, block_x, 0};
  return function->run(shape, job, bytes) ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

}  // extern "C"
