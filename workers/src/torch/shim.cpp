// What tch does not bind: OpenMP, the two allocators, streams, graphs and ragged flash attention.
// A function that can throw returns null, or the exception's text.
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <malloc.h>
#include <omp.h>

#include <atomic>

namespace at::cuda {
void clearCublasWorkspaces();
}

template <class Work>
static const char* guarded(Work work) {
  static thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

// libtorch keeps no count of the CPU's tensors, so this takes the place of its allocator and keeps one.
static struct CountingAllocator final : c10::Allocator {
  static inline std::atomic<uint64_t> held, peak;

  CountingAllocator() { c10::SetCPUAllocator(this, 1); }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    uint64_t now = held += malloc_usable_size(data), most = peak;
    while (most < now && !peak.compare_exchange_weak(most, now)) continue;
    return {data, data, &release, c10::Device(c10::kCPU)};
  }
  static void release(void* data) {
    held -= malloc_usable_size(data);
    c10::free_cpu(data);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} host_allocator;

extern "C" {

uint64_t lw_host_bytes_held() { return CountingAllocator::held; }

// The most that was held since the last call.
uint64_t lw_host_take_peak() { return CountingAllocator::peak.exchange(CountingAllocator::held); }

// On libtorch's own pool: a second pool would fight it for the cores.
void lw_on_threads(int threads, void (*work)(const void*, int), const void* context) {
#pragma omp parallel num_threads(threads)
  work(context, omp_get_thread_num());
}

// Capture is refused on the default stream, so all work moves to a pooled one.
const char* lw_use_side_stream(void** out) {
  return guarded([&] {
    auto stream = c10::cuda::getStreamFromPool();
    c10::cuda::setCurrentCUDAStream(stream);
    *out = stream.stream();
  });
}

// Graphs never run at once, so they all take their scratch memory from one pool.
const char* lw_capture_begin(at::cuda::CUDAGraph** out) {
  return guarded([&] {
    static auto pool = at::cuda::graph_pool_handle();
    *out = new at::cuda::CUDAGraph();
    (*out)->capture_begin(pool);
  });
}
const char* lw_capture_end(at::cuda::CUDAGraph* graph) { return guarded([&] { graph->capture_end(); }); }
const char* lw_replay(at::cuda::CUDAGraph* graph) { return guarded([&] { graph->replay(); }); }
void lw_graph_free(at::cuda::CUDAGraph* graph) { delete graph; }

// cuBLAS keeps its workspaces in libtorch's allocator, so they go first.
const char* lw_empty_cache(bool workspaces, int64_t* reserved) {
  return guarded([&] {
    if (workspaces) at::cuda::clearCublasWorkspaces();
    c10::cuda::CUDACachingAllocator::emptyCache();
    *reserved = c10::cuda::CUDACachingAllocator::getDeviceStats(0).reserved_bytes[0].current;
  });
}

// Causal, with each sequence's last query aligned to its last key. A window of 0 is none.
const char* lw_flash(const at::Tensor* q, const at::Tensor* k, const at::Tensor* v, const at::Tensor* q_starts,
                     const at::Tensor* k_starts, int64_t max_q, int64_t max_k, int64_t window, at::Tensor** out) {
  return guarded([&] {
    std::optional<int64_t> left, right;
    if (window > 0) left = window - 1, right = 0;
    *out = new at::Tensor(std::get<0>(at::_flash_attention_forward(*q, *k, *v, *q_starts, *k_starts, max_q, max_k,
                                                                   0.0, true, false, std::nullopt, left, right)));
  });
}
}
