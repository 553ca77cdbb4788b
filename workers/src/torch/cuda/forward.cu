// The fused steps of a forward pass, apart from attention.

// transformers rounds after each operator, and models were trained so.
__device__ float rounded(float x) { return widen(narrow(x)); }

// Fills in the tokens that the previous step drew, which the host had not seen when it planned this one.
KERNEL(resolve_tokens)(int* tokens, const int* drawn, i64 rows) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < rows && tokens[row] < 0) tokens[row] = drawn[-1 - tokens[row]];
}

// A block for each row.
KERNEL(add_norm)(half8* out, half8* residual, const half8* delta, const half8* weight) {
  size_t row = (size_t)blockIdx.x * (HIDDEN / 8);
  float squares = 0;
  for (int i = threadIdx.x; i < HIDDEN / 8; i += blockDim.x) {
    half8 sum = residual[row + i], change = delta[row + i];
    UNROLL for (int j = 0; j < 8; j++) {
      sum.at[j] = narrow(widen(sum.at[j]) + widen(change.at[j]));
      squares += widen(sum.at[j]) * widen(sum.at[j]);
    }
    residual[row + i] = sum;
  }
  float scale = rsqrtf(block_sum(squares) / HIDDEN + EPS);
  for (int i = threadIdx.x; i < HIDDEN / 8; i += blockDim.x) {
    half8 x = residual[row + i], w = weight[i];
    UNROLL for (int j = 0; j < 8; j++) x.at[j] = narrow(rounded(widen(x.at[j]) * scale) * widen(w.at[j]));
    out[row + i] = x;
  }
}

// A warp for each head of each row's packed qkv. The norms may be null.
KERNEL(rope_store)(half* q, half* keys, half* values, const half* qkv, const int* positions,
                   const int* slots, const float* table, const half* q_norm, const half* k_norm) {
  size_t row = blockIdx.x;
  int head = blockIdx.y * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (head >= HEADS + 2 * KV_HEADS) return;
  bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
  const half* in = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM;
  const half* norm = is_query ? q_norm : is_value ? nullptr : k_norm;
  half* out = is_query ? q + (row * HEADS + head) * DIM
                       : (is_value ? values : keys) + ((size_t)slots[row] * KV_HEADS + (head - HEADS) % KV_HEADS) * DIM;
  float scale = 1;
  if (norm) {
    float squares = 0;
    for (int i = lane; i < DIM; i += 32) squares += widen(in[i]) * widen(in[i]);
    scale = rsqrtf(lane_sum<32>(squares) / DIM + EPS);
  }
  const float* angle = table + (size_t)positions[row] * DIM;
  for (int low = lane; low < DIM / 2; low += 32) {
    int high = low + DIM / 2;
    float a = widen(in[low]), b = widen(in[high]);
    if (norm) {
      a = rounded(rounded(a * scale) * widen(norm[low]));
      b = rounded(rounded(b * scale) * widen(norm[high]));
    }
    out[low] = narrow(is_value ? a : a * angle[low] - b * angle[high]);
    out[high] = narrow(is_value ? b : b * angle[low] + a * angle[high]);
  }
}

KERNEL(silu_mul)(half8* out, const half8* gate_up) {
  size_t row = blockIdx.x, i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= FFN / 8) return;
  half8 gate = gate_up[2 * row * (FFN / 8) + i], up = gate_up[(2 * row + 1) * (FFN / 8) + i];
  UNROLL for (int j = 0; j < 8; j++) {
    float x = widen(gate.at[j]);
    gate.at[j] = narrow(rounded(x / (1 + __expf(-x))) * widen(up.at[j]));
  }
  out[row * (FFN / 8) + i] = gate;
}
