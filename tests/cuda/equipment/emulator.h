// Runs unmodified CUDA kernels on the CPU. Blocks run one after another, and a block's threads
// are fibers that take turns from one barrier to the next. It knows only what our kernels use.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("emulated_shared")))

struct Dim {
  unsigned x, y;
};
static Dim threadIdx, blockIdx, blockDim, gridDim;

extern char __start_emulated_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_emulated_shared[] __attribute__((weak, visibility("hidden")));

namespace emulator {

enum Status { kOk, kWrongArgumentSize, kDivergentBarrier, kTrapped, kBadLaunch };
enum Order { kForward, kReverse };  // any larger number seeds a shuffle

constexpr unsigned kMostThreads = 128, kStackBytes = 1 << 17;

struct Fiber {
  ucontext_t start;
  sigjmp_buf resume;
  bool started, waiting;
};

static Fiber fibers[kMostThreads];
static sigjmp_buf scheduler;
static void (*body)();
static bool trapped;

// Fibers are kept between launches and switch by long jumps, since swapcontext makes system calls.
static void yield(bool waiting) {
  fibers[threadIdx.x].waiting = waiting;
  if (!sigsetjmp(fibers[threadIdx.x].resume, 0)) siglongjmp(scheduler, 1);
}

static void serve() {
  for (;;) {
    body();
    yield(false);
  }
}

static void give_turn(unsigned thread) {
  Fiber& fiber = fibers[thread];
  threadIdx = {thread, 0};
  if (sigsetjmp(scheduler, 0)) return;
  if (fiber.started) siglongjmp(fiber.resume, 1);
  getcontext(&fiber.start);
  if (!fiber.start.uc_stack.ss_sp) fiber.start.uc_stack.ss_sp = malloc(kStackBytes);
  fiber.start.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.start, serve, 0);
  fiber.started = true;
  setcontext(&fiber.start);
}

static Status run_block(unsigned order, unsigned& seed) {
  unsigned turns[kMostThreads];
  const unsigned threads = blockDim.x;
  for (unsigned t = 0; t < threads; ++t) turns[t] = order == kReverse ? threads - 1 - t : t;
  // Shared memory starts as NaN, so that reading it too early shows.
  for (char* byte = __start_emulated_shared; byte != __stop_emulated_shared; ++byte) *byte = -1;
  for (;;) {
    for (unsigned t = 0; order > kReverse && t < threads; ++t) {
      const unsigned other = rand_r(&seed) % (t + 1), turn = turns[t];
      turns[t] = turns[other];
      turns[other] = turn;
    }
    unsigned waiting = 0;
    for (unsigned t = 0; t < threads; ++t) {
      give_turn(turns[t]);
      waiting += fibers[turns[t]].waiting;
    }
    if (trapped) return kTrapped;
    if (waiting == 0) return kOk;
    if (waiting < threads) return kDivergentBarrier;
  }
}

// `shape` is the grid's two sizes, the threads a block, and the order.
template <class Job, void (*kKernel)(Job)>
static Status launch(const unsigned* shape, const void* argument, size_t bytes) {
  static Job job;
  if (bytes != sizeof job) return kWrongArgumentSize;
  if (!shape[0] || !shape[1] || shape[1] > 65535 || shape[2] > kMostThreads) return kBadLaunch;
  memcpy(&job, argument, bytes);
  body = [] { kKernel(job); };
  gridDim = {shape[0], shape[1]};
  blockDim = {shape[2], 1};
  unsigned order = shape[3], seed = order, blocks = gridDim.x * gridDim.y;
  for (unsigned step = 0; step < blocks; ++step) {
    const unsigned block = order == kForward ? step : blocks - 1 - step;
    blockIdx = {block % gridDim.x, block / gridDim.x};
    if (const Status status = run_block(order, seed)) {
      for (Fiber& fiber : fibers) fiber.started = false;
      trapped = false;
      return status;
    }
  }
  return kOk;
}

}  // namespace emulator

#define EMULATE(kernel, Job)                                                              \
  extern "C" int emulate_##kernel(const unsigned* shape, const void* job, size_t bytes) { \
    return emulator::launch<Job, kernel>(shape, job, bytes);                              \
  }

// Our only blocks that use it are one warp.
static void __syncwarp() { emulator::yield(true); }

static void __trap() {
  emulator::trapped = true;
  emulator::yield(false);
}

template <class T>
static void atomicAdd(T* target, T value) {
  *target += value;
}

static void atomicMax(unsigned long long* target, unsigned long long value) {
  if (value > *target) *target = value;
}

static void atomicMin(unsigned long long* target, unsigned long long value) {
  if (value < *target) *target = value;
}

static double __dmul_rn(double a, double b) {
  volatile double product = a * b;  // so that it is not fused
  return product;
}

static long long __double_as_longlong(double value) {
  long long bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static int __double2loint(double value) { return int(__double_as_longlong(value)); }
static int __double2hiint(double value) { return int(__double_as_longlong(value) >> 32); }

static double __hiloint2double(int high, int low) {
  const unsigned long long bits = static_cast<unsigned long long>(high) << 32 | unsigned(low);
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
