// Paged attention for rows that decode, on the tensor cores.
//
// The host cuts the batch's contexts into segments, and deals them out in shares of equal work (`work.rs`). A thread
// block takes one share for one KV head, and leaves a partial result for each segment. `merge_segments` joins a row's.
// A warp takes a page (a KV block) at a time, and reads it once for up to 8 query heads.
#define GROUP (HEADS / KV_HEADS)
#define WARPS (ATTEND_THREADS / 32)
// A head is this many loads of 16 bytes. The 4 lanes of a quad share a key's, and the 8 quads share a value's.
#define UNITS (DIM / 8)
#define KEY_LOADS ((UNITS + 3) / 4)
#define VALUE_LOADS ((UNITS + 7) / 8)
// A partial result for one head is its weighted sum, then its highest score and the sum of its weights.
#define MOST DIM
#define TOTAL (DIM + 1)
#define PARTIAL (DIM + 2)
// Finite, so that a warp which got no page weighs 0 and not NaN.
#define NO_SCORE -1e30f
// Where `mma` puts a lane: its quad, and its place in the quad.
#define QUAD (int)(threadIdx.x % 32 / 4)
#define MEMBER (int)(threadIdx.x % 4)

static_assert(BLOCK == 16, "a page is the depth of one product");

// Positions from `begin` up to `end` of one row. `table` is where in the batch the row's block table begins.
struct alignas(16) Segment { int row, table, begin, end; };

// A lane's part of a page. `mma` sums over a head's numbers in any order, so each lane takes those that lie together
// in memory, and nothing passes through shared memory.
struct Page {
  // The tokens of the page that are in the segment, both included.
  int first, last;
  Pairs keys[2][KEY_LOADS], values[4][VALUE_LOADS];

  // The four tokens whose scores and values this lane holds.
  __device__ static int token(int t) { return t / 2 * 8 + 2 * MEMBER + t % 2; }

  // A load that has no place of its own repeats another. A branch would make each load wait for the one before it,
  // and a slot that was never written may hold a NaN, which a weight of 0 would not hide.
  __device__ Pairs read(const Pairs* head, int token, int unit) const {
    return head[min(max(token, first), last) * KV_HEADS * UNITS + min(unit, UNITS - 1)];
  }

  __device__ void load(const Pairs* key_head, const Pairs* value_head, Segment segment, int page) {
    first = segment.begin - page * BLOCK, last = segment.end - 1 - page * BLOCK;
    UNROLL for (int t = 0; t < 2; t++)
      UNROLL for (int i = 0; i < KEY_LOADS; i++) keys[t][i] = read(key_head, 8 * t + QUAD, 4 * i + MEMBER);
    UNROLL for (int t = 0; t < 4; t++)
      UNROLL for (int i = 0; i < VALUE_LOADS; i++) values[t][i] = read(value_head, token(t), 8 * i + QUAD);
  }
};

__device__ unsigned pair(float low, float high) { return narrow(low) | (unsigned)narrow(high) << 16; }
__device__ unsigned low_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x5410); }
__device__ unsigned high_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x7632); }

// A lane's part of a warp's running softmax.
struct Running {
  // These are of head QUAD. `total` covers only this lane's tokens.
  float most = NO_SCORE, total = 0;
  // `sums[i][j][c]` is of head 2 * MEMBER + c % 2, and is number 2 * j + c / 2 of unit 8 * i + QUAD.
  float sums[VALUE_LOADS][4][4] = {};

  __device__ void add(const Page& page, const Pairs (&query)[KEY_LOADS]) {
    // Heads times keys. Half of the rows are left empty, which costs little beside the wait for memory.
    float dots[2][4] = {};
    UNROLL for (int i = 0; i < KEY_LOADS; i++)
      UNROLL for (int t = 0; t < 2; t++)
        UNROLL for (int j = 0; j < 4; j += 2)
          mma(dots[t], {query[i].at[j], 0, query[i].at[j + 1], 0}, {page.keys[t][i].at[j], page.keys[t][i].at[j + 1]});

    float scores[4], weights[4], best = most;
    UNROLL for (int t = 0; t < 4; t++) {
      bool seen = page.first <= Page::token(t) && Page::token(t) <= page.last;
      scores[t] = seen ? dots[t / 2][t % 2] * rsqrtf((float)DIM) : NO_SCORE;
      best = fmaxf(best, scores[t]);
    }
    UNROLL for (int step = 1; step < 4; step *= 2) best = fmaxf(best, __shfl_xor_sync(~0u, best, step));
    float shrink = __expf(most - best);
    most = best, total *= shrink;
    UNROLL for (int t = 0; t < 4; t++) weights[t] = __expf(scores[t] - best), total += weights[t];

    // Values times heads, so that the weights are already where `mma` takes them, and no row of the sums is empty.
    float shrinks[2] = {__shfl_sync(~0u, shrink, 4 * (2 * MEMBER)), __shfl_sync(~0u, shrink, 4 * (2 * MEMBER + 1))};
    UNROLL for (int i = 0; i < VALUE_LOADS; i++)
      UNROLL for (int j = 0; j < 4; j++) {
        unsigned v[4];
        UNROLL for (int c = 0; c < 4; c++) sums[i][j][c] *= shrinks[c % 2];
        UNROLL for (int t = 0; t < 4; t++) v[t] = page.values[t][i].at[j];
        mma(sums[i][j], {low_halves(v[0], v[1]), high_halves(v[0], v[1]), low_halves(v[2], v[3]), high_halves(v[2], v[3])},
            {pair(weights[0], weights[1]), pair(weights[2], weights[3])});
      }
  }

  __device__ void store(float (&heads)[8][PARTIAL]) const {
    float whole = lane_sum<4>(total);
    if (MEMBER == 0) heads[QUAD][MOST] = most, heads[QUAD][TOTAL] = whole;
    UNROLL for (int i = 0; i < VALUE_LOADS; i++) {
      int unit = 8 * i + QUAD;
      UNROLL for (int j = 0; j < 4; j++)
        UNROLL for (int c = 0; c < 4; c++)
          if (unit < UNITS) heads[2 * MEMBER + c % 2][8 * unit + 2 * j + c / 2] = sums[i][j][c];
    }
  }
};

// Joins partial results, for one number of one head.
struct Merged {
  float most = NO_SCORE, total = 0, sum = 0;

  __device__ void add(const float* partial, int number) {
    float best = fmaxf(most, partial[MOST]), ours = __expf(most - best), theirs = __expf(partial[MOST] - best);
    most = best, total = total * ours + partial[TOTAL] * theirs, sum = sum * ours + partial[number] * theirs;
  }
};

// The grid is (8 heads of a group, share). Share `s` is the segments from `shares[s]` up to `shares[s + 1]`.
KERNEL(attend)(float* partials, const Pairs* q, const Pairs* keys, const Pairs* values, const int* batch,
               const Segment* segments, const int* shares) {
  __shared__ float warps[WARPS][8][PARTIAL];
  int parts = (GROUP + 7) / 8, kv_head = blockIdx.x / parts, skipped = blockIdx.x % parts * 8;
  int first_head = kv_head * GROUP + skipped, heads = min(GROUP - skipped, 8), warp = threadIdx.x / 32;

  for (int index = shares[blockIdx.y]; index < shares[blockIdx.y + 1]; index++) {
    Segment segment = segments[index];
    Pairs query[KEY_LOADS] = {};
    UNROLL for (int i = 0; i < KEY_LOADS; i++) {
      int unit = 4 * i + MEMBER;
      if (QUAD < heads && unit < UNITS) query[i] = q[((size_t)segment.row * HEADS + first_head + QUAD) * UNITS + unit];
    }

    Page page;
    Running running;
    int at = segment.begin / BLOCK + warp, last = (segment.end - 1) / BLOCK;
    // The table is read a page ahead, so that a page's loads wait for nothing.
    int block = batch[segment.table + min(at, last)];
    auto load = [&](int at) {
      size_t head = ((size_t)block * BLOCK * KV_HEADS + kv_head) * UNITS;
      block = batch[segment.table + min(at + WARPS, last)];
      page.load(keys + head, values + head, segment, at);
    };
    // Loading at the foot of the loop puts a whole page in flight. At its head, the compiler holds the values back.
    if (at <= last) load(at);
#pragma unroll 1
    for (; at <= last; at += WARPS) {
      running.add(page, query);
      if (at + WARPS <= last) load(at + WARPS);
    }

    __syncthreads();
    running.store(warps[warp]);
    __syncthreads();
    for (int i = threadIdx.x; i < heads * DIM; i += ATTEND_THREADS) {
      int head = i / DIM, number = i % DIM;
      Merged merged;
      UNROLL for (int w = 0; w < WARPS; w++) merged.add(warps[w][head], number);
      float* out = partials + ((size_t)index * HEADS + first_head + head) * PARTIAL;
      out[number] = merged.sum;
      if (number == 0) out[MOST] = merged.most, out[TOTAL] = merged.total;
    }
  }
}

// The grid is (row, head), with a thread for each number. Row `r` is the segments from `rows[r]` up to `rows[r + 1]`.
KERNEL(merge_segments)(half* out, const float* partials, const int* rows) {
  Merged merged;
  int end = rows[blockIdx.x + 1];
#pragma unroll 8
  for (int index = rows[blockIdx.x]; index < end; index++)
    merged.add(partials + ((size_t)index * HEADS + blockIdx.y) * PARTIAL, threadIdx.x);
  out[((size_t)blockIdx.x * HEADS + blockIdx.y) * DIM + threadIdx.x] = narrow(merged.sum / merged.total);
}
