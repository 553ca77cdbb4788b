// Paged attention for rows that decode. The grid is (row, KV head, split of the context), so a long context fills
// the card, and each key and value is read once for all the query heads of its group.
#define GROUP (HEADS / KV_HEADS)
#define ATTEND_THREADS 128
// A team of lanes reads one token's head, 16 bytes each.
#define TEAM (DIM <= 32 ? 4 : DIM <= 64 ? 8 : DIM <= 128 ? 16 : 32)
#define TEAMS (ATTEND_THREADS / TEAM)
// Tokens that a team has in flight.
#define DEPTH 4
// A split's result for one head: its weighted sum, its highest score, and the sum of its weights.
#define PARTIAL (DIM + 2)
// Finite, so that an empty split weighs 0 and not NaN.
#define NO_SCORE -1e30f

// `tables` holds, for each row, where in `batch` its block table begins. A window of 0 is none.
extern "C" __global__ void __launch_bounds__(ATTEND_THREADS)
attend(float* partials, const half8* q, const half8* keys, const half8* values, const int* positions, const int* tables,
       const int* batch, i64 window) {
  size_t row = blockIdx.x, first_head = row * HEADS + blockIdx.y * GROUP;
  int team = threadIdx.x / TEAM, lane = threadIdx.x % TEAM;
  bool in_head = lane < DIM / 8;
  int length = positions[row] + 1, first = window > 0 && length > window ? length - (int)window : 0;
  int share = (length - first + gridDim.z - 1) / gridDim.z;
  int begin = first + blockIdx.z * share, end = begin + share < length ? begin + share : length;
  const int* table = batch + tables[row];

  float query[GROUP][8], sum[GROUP][8], most[GROUP], total[GROUP];
#pragma unroll
  for (int g = 0; g < GROUP; g++) {
    half8 raw = {};
    if (in_head) raw = q[(first_head + g) * (DIM / 8) + lane];
#pragma unroll
    for (int j = 0; j < 8; j++) query[g][j] = widen(raw.at[j]) * rsqrtf((float)DIM), sum[g][j] = 0;
    most[g] = NO_SCORE, total[g] = 0;
  }

  for (int base = begin; base < end; base += TEAMS * DEPTH) {
    half8 k[DEPTH] = {}, v[DEPTH] = {};
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      int token = base + d * TEAMS + team;
      if (token < end && in_head) {
        size_t slot = (size_t)table[token / BLOCK] * BLOCK + token % BLOCK;
        size_t at = (slot * KV_HEADS + blockIdx.y) * (DIM / 8) + lane;
        k[d] = keys[at], v[d] = values[at];
      }
    }
#pragma unroll
    for (int g = 0; g < GROUP; g++) {
      float score[DEPTH], best = most[g];
#pragma unroll
      for (int d = 0; d < DEPTH; d++) {
        float dot = 0;
#pragma unroll
        for (int j = 0; j < 8; j++) dot += query[g][j] * widen(k[d].at[j]);
        score[d] = lane_sum<TEAM>(dot);
        if (base + d * TEAMS + team < end) best = fmaxf(best, score[d]);
      }
      float shrink = __expf(most[g] - best);
      most[g] = best, total[g] *= shrink;
#pragma unroll
      for (int j = 0; j < 8; j++) sum[g][j] *= shrink;
#pragma unroll
      for (int d = 0; d < DEPTH; d++) {
        float weight = base + d * TEAMS + team < end ? __expf(score[d] - best) : 0.f;
        total[g] += weight;
#pragma unroll
        for (int j = 0; j < 8; j++) sum[g][j] += weight * widen(v[d].at[j]);
      }
    }
  }

  __shared__ float teams[TEAMS][PARTIAL];
#pragma unroll
  for (int g = 0; g < GROUP; g++) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < 8; j++)
      if (in_head) teams[team][lane * 8 + j] = sum[g][j];
    if (lane == 0) teams[team][DIM] = most[g], teams[team][DIM + 1] = total[g];
    __syncthreads();
    float best = NO_SCORE;
    for (int t = 0; t < TEAMS; t++) best = fmaxf(best, teams[t][DIM]);
    float* out = partials + ((first_head + g) * gridDim.z + blockIdx.z) * PARTIAL;
    for (int i = threadIdx.x; i < PARTIAL; i += ATTEND_THREADS) {
      float merged = 0;
      for (int t = 0; t < TEAMS; t++) merged += teams[t][i] * __expf(teams[t][DIM] - best);
      out[i] = i == DIM ? best : merged;
    }
  }
}

// A block for each head of each row, a thread for each of its numbers.
extern "C" __global__ void merge_splits(half* out, const float* partials, i64 splits) {
  const float* head = partials + blockIdx.x * splits * PARTIAL;
  float best = NO_SCORE, sum = 0, total = 0;
  for (int s = 0; s < splits; s++) best = fmaxf(best, head[s * PARTIAL + DIM]);
  for (int s = 0; s < splits; s++) {
    float weight = __expf(head[s * PARTIAL + DIM] - best);
    sum += weight * head[s * PARTIAL + threadIdx.x], total += weight * head[s * PARTIAL + DIM + 1];
  }
  out[(size_t)blockIdx.x * DIM + threadIdx.x] = narrow(sum / total);
}
