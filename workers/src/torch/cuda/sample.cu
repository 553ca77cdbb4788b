// The twin of `sampler.rs`: penalties, filters and the draw, with no sort. A block for each row of float32 logits.
typedef unsigned long long u64;
#define MINUS_INFINITY __uint_as_float(0xFF800000u)

// As `sample.rs` packs them. `adjustments` and `allowed` count words from the start of the buffer; 0 is none.
// For `uncounted` and `count`, -1 is none.
struct Draw {
  unsigned noise_low, noise_high;
  float temperature, top_p, floor, repetition, presence, frequency;
  int top_k, adjustments, adjusted, uncounted, allowed;
};
struct Adjustment { int token; float bias; int count; };
struct Best { float score; int token; };

__device__ u64 mix(u64 z) {
  z += 0x9E3779B97F4A7C15ull;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

// A tie goes to the lowest token.
__device__ Best warp_best(Best mine) {
  for (int step = 16; step; step /= 2) {
    Best other = {__shfl_xor_sync(~0u, mine.score, step), __shfl_xor_sync(~0u, mine.token, step)};
    if (other.score > mine.score || (other.score == mine.score && other.token < mine.token)) mine = other;
  }
  return mine;
}

__device__ Best block_best(Best mine) {
  __shared__ Best partial[32];
  mine = warp_best(mine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = mine;
  __syncthreads();
  return warp_best(partial[threadIdx.x % 32 < blockDim.x / 32 ? threadIdx.x % 32 : 0]);
}

#define EACH_TOKEN _Pragma("unroll 8") for (int token = threadIdx.x; token < VOCAB; token += blockDim.x)

// The k-th highest score that is at least `floor`, or `floor` if there are fewer. Scores are never positive, so their
// magnitudes sort as their bits do, and the answer is found a byte at a time.
__device__ float kth_score(const float* logits, float top, float scale, float floor, int k) {
  __shared__ int counts[256];
  unsigned found = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    __syncthreads();
    for (int i = threadIdx.x; i < 256; i += blockDim.x) counts[i] = 0;
    __syncthreads();
    EACH_TOKEN {
      float score = (logits[token] - top) * scale;
      unsigned bits = __float_as_uint(score) & 0x7FFFFFFFu;
      if (score >= floor && (bits ^ found) >> shift >> 8 == 0) atomicAdd(&counts[bits >> shift & 255], 1);
    }
    __syncthreads();
    int byte = 0;
    while (byte < 256 && k > counts[byte]) k -= counts[byte++];
    if (byte == 256) return floor;
    found |= (unsigned)byte << shift;
  }
  return -__uint_as_float(found);
}

// The probability, unnormalised, of the scores that are at least `floor` and more than `above`.
__device__ float mass(const float* logits, float top, float scale, float floor, float above) {
  float sum = 0;
  EACH_TOKEN {
    float score = (logits[token] - top) * scale;
    if (score >= floor && score > above) sum += __expf(score);
  }
  return block_sum(sum);
}

// `__fmul_rn` keeps a product from being fused with the sum after it, so that it is rounded as on the host.
__device__ void adjust(float* logits, const Draw& draw, Adjustment change) {
  float logit = logits[change.token] + change.bias;
  if (change.count >= 0) {
    logit = logit > 0 ? logit / draw.repetition : __fmul_rn(logit, draw.repetition);
    logit -= (change.count > 0 ? draw.presence : 0) + __fmul_rn(draw.frequency, change.count);
  }
  logits[change.token] = logit;
}

// `previous` holds the previous step's tokens, which the host had not seen when it planned this one.
KERNEL(sample)(int* drawn, float* all_logits, const int* words, const int* previous) {
  float* logits = all_logits + (size_t)blockIdx.x * VOCAB;
  Draw draw = ((const Draw*)words)[blockIdx.x];
  int uncounted = draw.uncounted < 0 ? -1 : previous[draw.uncounted];
  bool listed = false;
  for (int i = threadIdx.x; i < draw.adjusted; i += blockDim.x) {
    Adjustment change = ((const Adjustment*)(words + draw.adjustments))[i];
    if (change.token == uncounted) change.count = change.count < 0 ? 1 : change.count + 1, listed = true;
    adjust(logits, draw, change);
  }
  if (uncounted >= 0 && block_sum(listed) == 0 && threadIdx.x == 0) adjust(logits, draw, {uncounted, 0, 1});
  __syncthreads();
  if (draw.allowed) {
    EACH_TOKEN if (!(words[draw.allowed + token / 32] >> token % 32 & 1)) logits[token] = MINUS_INFINITY;
  }
  Best top = {MINUS_INFINITY, 0};
  EACH_TOKEN if (logits[token] > top.score) top = {logits[token], token};
  top = block_best(top);

  int chosen = top.token;
  if (draw.temperature > 0) {
    float scale = 1 / draw.temperature, floor = draw.floor, above = MINUS_INFINITY;
    if (draw.top_k > 0) floor = kth_score(logits, top.score, scale, floor, draw.top_k);
    float nucleus = draw.top_p < 1 ? draw.top_p * mass(logits, top.score, scale, floor, above) : 0;
    u64 noise = (u64)draw.noise_high << 32 | draw.noise_low;
    // A winner outside the nucleus rules out itself and all below it.
    while (true) {
      Best winner = {MINUS_INFINITY, 0};
      EACH_TOKEN {
        float score = (logits[token] - top.score) * scale;
        if (score >= floor && score > above) {
          float uniform = ((unsigned)(mix(noise ^ (u64)token) >> 41) + 0.5f) / (1 << 23);
          float noisy = score - logf(-logf(uniform));
          if (noisy > winner.score) winner = {noisy, token};
        }
      }
      winner = block_best(winner);
      if (winner.score == MINUS_INFINITY) break;
      chosen = winner.token, above = (logits[chosen] - top.score) * scale;
      if (draw.top_p >= 1 || above == 0 || mass(logits, top.score, scale, floor, above) < nucleus) break;
    }
  }
  if (threadIdx.x == 0) drawn[blockIdx.x] = chosen;
}
