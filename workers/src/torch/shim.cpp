// What tch does not bind: the two allocators, streams, graphs and ragged flash attention.
// A function that can throw returns null, or the exception's text.
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <dlfcn.h>
#include <malloc.h>

#include <atomic>

using Graph = at::cuda::CUDAGraph;

// All that is called in libtorch_cuda.so. It is not linked, because it needs gigabytes of libraries that a worker on
// the CPU has no use for. A method takes its object as a first argument.
static struct {
  c10::MempoolId_t (*graph_pool_handle)();
  void (*clear_cublas_workspaces)();
  void (*construct)(Graph*, bool keep_graph);
  void (*destruct)(Graph*);
  void (*capture_begin)(Graph*, c10::MempoolId_t, cudaStreamCaptureMode);
  void (*capture_end)(Graph*);
  void (*replay)(Graph*);
} torch_cuda;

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

// It must come before any other call to libtorch, which looks for CUDA only once.
const char* lw_load_cuda() {
  return guarded([] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_GLOBAL);
    if (!library) throw std::runtime_error(dlerror());
    auto find = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
      if (!function) throw std::runtime_error(dlerror());
    };
    find(torch_cuda.graph_pool_handle, "_ZN2at4cuda17graph_pool_handleEv");
    find(torch_cuda.clear_cublas_workspaces, "_ZN2at4cuda21clearCublasWorkspacesEv");
    find(torch_cuda.construct, "_ZN2at4cuda9CUDAGraphC1Eb");
    find(torch_cuda.destruct, "_ZN2at4cuda9CUDAGraphD1Ev");
    find(torch_cuda.capture_begin, "_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode");
    find(torch_cuda.capture_end, "_ZN2at4cuda9CUDAGraph11capture_endEv");
    find(torch_cuda.replay, "_ZN2at4cuda9CUDAGraph6replayEv");
  });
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
const char* lw_capture_begin(Graph** out) {
  return guarded([&] {
    static auto pool = torch_cuda.graph_pool_handle();
    auto graph = static_cast<Graph*>(operator new(sizeof(Graph)));
    torch_cuda.construct(graph, false);
    *out = graph;
    torch_cuda.capture_begin(graph, pool, cudaStreamCaptureModeGlobal);
  });
}
const char* lw_capture_end(Graph* graph) { return guarded([&] { torch_cuda.capture_end(graph); }); }
const char* lw_replay(Graph* graph) { return guarded([&] { torch_cuda.replay(graph); }); }
void lw_graph_free(Graph* graph) {
  if (graph) torch_cuda.destruct(graph);
  operator delete(graph);
}

// cuBLAS keeps its workspaces in libtorch's allocator, so they go first.
const char* lw_empty_cache(bool workspaces, int64_t* reserved) {
  return guarded([&] {
    if (workspaces) torch_cuda.clear_cublas_workspaces();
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
