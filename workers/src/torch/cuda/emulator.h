// Enough of CUDA for g++ to run the kernels in tests: each thread of a block is a fibre that yields at barriers.
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <vector>

#define EMULATED
#define __global__
#define __device__ static
#define __shared__ static
#define __launch_bounds__(threads)
#define __expf expf

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From>
static To bits_as(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
static float __uint_as_float(unsigned x) { return bits_as<float>(x); }
static unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fmul_rn(float a, float b) { return a * b; }
static void atomicAdd(int* at, int amount) { *at += amount; }

static float widen(unsigned short x);
static unsigned short narrow(float x);
#define EMULATED_CONVERSIONS                                                                                   \
  static float widen(unsigned short x) { return BF16 ? __uint_as_float(x << 16) : (float)bits_as<_Float16>(x); } \
  static unsigned short narrow(float x) {                                                                      \
    unsigned bits = __float_as_uint(x);                                                                        \
    return BF16 ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits_as<unsigned short>((_Float16)x);             \
  }

struct Barrier { unsigned arrived, round; };
struct Fibre { ucontext_t context; bool done; unsigned mail; char stack[32768]; };
static std::vector<Fibre> fibres;
static ucontext_t scheduler;
static Barrier block_barrier, warp_barriers[32];
static unsigned long progress;

static void meet(Barrier& barrier, unsigned threads) {
  unsigned round = barrier.round;
  progress++;
  if (++barrier.arrived == threads) barrier = {0, round + 1};
  while (barrier.round == round) swapcontext(&fibres[threadIdx.x].context, &scheduler);
}

static void __syncthreads() { meet(block_barrier, blockDim.x); }

template <class T>
static T __shfl_xor_sync(unsigned, T value, int mask) {
  fibres[threadIdx.x].mail = bits_as<unsigned>(value);
  meet(warp_barriers[threadIdx.x / 32], 32);
  value = bits_as<T>(fibres[threadIdx.x ^ mask].mail);
  meet(warp_barriers[threadIdx.x / 32], 32);
  return value;
}

// Every argument is 64 bits wide and a callee ignores extra ones, so one signature serves all kernels.
typedef long long Word;
typedef void (*Kernel)(Word, Word, Word, Word, Word, Word, Word, Word, Word);
static Kernel running;
static const Word* a;

static void run_thread() {
  running(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
  fibres[threadIdx.x].done = true;
  progress++;
}

// Returns false if some threads wait at a barrier that the others never reach.
extern "C" bool emulate(Kernel kernel, const unsigned* grid, unsigned threads, const Word* arguments) {
  running = kernel, a = arguments, gridDim = {grid[0], grid[1], grid[2]}, blockDim = {threads, 1, 1};
  if (fibres.size() < threads) fibres.resize(threads);
  for (unsigned block = 0; block < grid[0] * grid[1] * grid[2]; block++) {
    blockIdx = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
    for (unsigned t = 0; t < threads; t++) {
      Fibre& fibre = fibres[t];
      getcontext(&fibre.context);
      fibre.context.uc_stack = {fibre.stack, 0, sizeof fibre.stack}, fibre.context.uc_link = &scheduler;
      fibre.done = false;
      makecontext(&fibre.context, run_thread, 0);
    }
    for (bool busy = true; busy;) {
      unsigned long before = progress;
      busy = false;
      for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
        if (!fibres[threadIdx.x].done) busy = true, swapcontext(&scheduler, &fibres[threadIdx.x].context);
      if (busy && progress == before) return false;
    }
  }
  return true;
}
