// Enough of CUDA for g++ to run the kernels in tests: each thread of a block is a fibre that yields where it must wait.
//
// A warp runs as far as it can before the next one starts. With the order run both ways, that shows a missing barrier.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#define EMULATED
#define __global__
#define __device__ inline
#define __shared__ static
#define __launch_bounds__(threads, blocks)
#define __expf expf
using std::max, std::min;

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From>
static To bits_as(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
static float __uint_as_float(unsigned x) { return bits_as<float>(x); }
static unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fmul_rn(float a, float b) { return a * b; }
static void atomicAdd(int* at, int amount) { *at += amount; }

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int at = 0; at < 4; at++) result |= (bytes >> 8 * (selector >> 4 * at & 7) & 255) << 8 * at;
  return result;
}

// They are defined after the kernels' source, which says what BF16 is.
static float widen(unsigned short x);
static unsigned short narrow(float x);
#define EMULATED_CONVERSIONS                                                                                     \
  static float widen(unsigned short x) { return BF16 ? __uint_as_float(x << 16) : (float)bits_as<_Float16>(x); } \
  static unsigned short narrow(float x) {                                                                        \
    unsigned bits = __float_as_uint(x);                                                                          \
    return BF16 ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits_as<unsigned short>((_Float16)x);               \
  }

struct Barrier { unsigned arrived, round; };
struct Fibre {
  jmp_buf paused;
  bool started, done;
  // It cannot run while this barrier is still in this round.
  Barrier* barrier;
  unsigned round;
  char stack[32768];
};
// What a warp's lanes hand each other. A lane can be one exchange ahead of another, so there are two of each.
struct Exchange { unsigned words[32]; float a[16][16], b[8][16]; };
struct Warp { Barrier barrier; Exchange exchanges[2]; };

static Fibre fibres[1024];
static Warp warps[32];
static Barrier block_barrier;
static jmp_buf scheduler;

static void yield() {
  if (!_setjmp(fibres[threadIdx.x].paused)) _longjmp(scheduler, 1);
}

static void meet(Barrier& barrier, unsigned threads) {
  fibres[threadIdx.x].barrier = &barrier, fibres[threadIdx.x].round = barrier.round;
  if (++barrier.arrived == threads) barrier = {0, barrier.round + 1};
  yield();
}

static void __syncthreads() { meet(block_barrier, blockDim.x); }

template <class Write>
static const Exchange& exchange(Write write) {
  Warp& warp = warps[threadIdx.x / 32];
  Exchange& current = warp.exchanges[warp.barrier.round % 2];
  write(current);
  meet(warp.barrier, 32);
  return current;
}

template <class T>
static T __shfl_sync(unsigned, T value, int lane) {
  return bits_as<T>(exchange([&](Exchange& to) { to.words[threadIdx.x % 32] = bits_as<unsigned>(value); }).words[lane]);
}

template <class T>
static T __shfl_xor_sync(unsigned lanes, T value, int mask) { return __shfl_sync(lanes, value, threadIdx.x % 32 ^ mask); }

// How many tensor-core products each of a grid's first blocks has made, in all launches.
extern "C" { unsigned long products[4096]; }
static unsigned block_number;

// mma.sync.m16n8k16, with the elements placed as in the PTX manual and CUTLASS's MMA_Traits.
static void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  int group = threadIdx.x % 32 >> 2, column = threadIdx.x % 4 * 2;
  auto element = [](const unsigned* pairs, int i) { return widen(pairs[i / 2] >> 16 * (i & 1)); };
  const Exchange& all = exchange([&](Exchange& to) {
    for (int i = 0; i < 8; i++) to.a[group + (i & 2 ? 8 : 0)][column + (i & 1) + (i & 4 ? 8 : 0)] = element(a, i);
    for (int i = 0; i < 4; i++) to.b[group][column + (i & 1) + (i & 2 ? 8 : 0)] = element(b, i);
  });
  for (int k = 0; k < 16; k++)
    for (int i = 0; i < 4; i++) c[i] += all.a[group + (i & 2 ? 8 : 0)][k] * all.b[column + (i & 1)][k];
  if (threadIdx.x % 32 == 0 && block_number < 4096) products[block_number]++;
}

// Every argument is 64 bits wide and a callee ignores extra ones, so one signature serves all kernels.
typedef long long Word;
typedef void (*Kernel)(Word, Word, Word, Word, Word, Word, Word, Word, Word);
static Kernel running;
static const Word* a;

// A fibre is made once and runs every launch, because making one and `swapcontext` each cost a system call.
static void run_threads() {
  while (true) {
    running(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
    fibres[threadIdx.x].done = true;
    yield();
  }
}

// Returns whether the thread could run.
__attribute__((noinline)) static bool resume(unsigned thread) {
  Fibre& fibre = fibres[thread];
  if (fibre.done || (fibre.barrier && fibre.barrier->round == fibre.round)) return false;
  threadIdx.x = thread, fibre.barrier = nullptr;
  if (_setjmp(scheduler)) return true;
  if (fibre.started) _longjmp(fibre.paused, 1);
  static ucontext_t context;
  fibre.started = true;
  getcontext(&context);
  context.uc_stack = {fibre.stack, 0, sizeof fibre.stack};
  makecontext(&context, run_threads, 0);
  return setcontext(&context);
}

// Returns false if some threads wait at a barrier that the others never reach.
extern "C" bool emulate(Kernel kernel, const unsigned* grid, unsigned threads, const Word* arguments, bool reversed) {
  running = kernel, a = arguments, gridDim = {grid[0], grid[1], grid[2]}, blockDim = {threads, 1, 1};
  auto nth = [&](unsigned n, unsigned count) { return reversed ? count - 1 - n : n; };
  unsigned blocks = grid[0] * grid[1] * grid[2], warp_count = (threads + 31) / 32;
  for (unsigned block = 0; block < blocks; block++) {
    block_number = nth(block, blocks);
    blockIdx = {block_number % grid[0], block_number / grid[0] % grid[1], block_number / grid[0] / grid[1]};
    for (unsigned t = 0; t < threads; t++) fibres[t].done = false;
    for (bool block_moved = true; block_moved;) {
      block_moved = false;
      for (unsigned warp = 0; warp < warp_count; warp++) {
        unsigned first = 32 * nth(warp, warp_count), lanes = min(32u, threads - first);
        for (bool warp_moved = true; warp_moved; block_moved |= warp_moved) {
          warp_moved = false;
          for (unsigned lane = 0; lane < lanes; lane++) warp_moved |= resume(first + nth(lane, lanes));
        }
      }
    }
    if (!std::all_of(fibres, fibres + threads, [](const Fibre& fibre) { return fibre.done; })) return false;
  }
  return true;
}
