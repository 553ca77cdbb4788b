// What every kernel uses. NVRTC compiles the kernels at start, after the macros of `source.rs`, which give the model's
// shape and each kernel's launch bounds. There are no headers, so a 16-bit float is its bits. Every argument of a
// kernel is a pointer or a 64-bit integer.
#define KERNEL(name) extern "C" __global__ void name##_BOUNDS name
#define UNROLL _Pragma("unroll")

typedef unsigned short half;
typedef long long i64;
struct alignas(16) half8 { half at[8]; };
// The same 16 bytes as four registers. The first number of each pair is in the low bits.
struct alignas(16) Pairs { unsigned at[4]; };

// The emulator has its own form of these instructions.
#ifndef EMULATED
#if BF16
#define HALF_TYPE "bf16"
__device__ float widen(half x) { return __uint_as_float((unsigned)x << 16); }
#else
#define HALF_TYPE "f16"
__device__ float widen(half x) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }
#endif
__device__ half narrow(float x) { half r; asm("cvt.rn." HALF_TYPE ".f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }

// A warp adds A (16 x 16) times B (16 x 8) to C (16 x 8), on the tensor cores. With quad = lane / 4 and
// k = 2 * (lane % 4), a lane holds these elements. Each register of A and B is a pair, whose second has the next k.
//   a = A[quad][k], A[quad + 8][k], A[quad][k + 8], A[quad + 8][k + 8]
//   b = B[k][quad], B[k + 8][quad]
//   c = C[quad][k], C[quad][k + 1], C[quad + 8][k], C[quad + 8][k + 1]
__device__ void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm volatile(
#if __CUDA_ARCH__ >= 800
      "mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else
      // Turing multiplies half as deep at a time.
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
#endif
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

// Over each aligned run of LANES threads.
template <int LANES>
__device__ float lane_sum(float x) {
  UNROLL for (int step = LANES / 2; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

// Every thread of the block gets the result.
__device__ float block_sum(float x) {
  __shared__ float partial[32];
  x = lane_sum<32>(x);
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
  __syncthreads();
  return lane_sum<32>(threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : 0.f);
}
