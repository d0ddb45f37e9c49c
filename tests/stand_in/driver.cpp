// A stand-in for libcuda.so.1 on the CPU, under the real pycuda and cuda-bindings. It is no evidence about a GPU.
//
// Device memory is host memory, a stream is a queue, a graph is a list, and a kernel is its source under the
// simulator. Work runs as late as the driver's rules allow: only when the host waits for it, and an event's
// wait runs nothing that was enqueued after the event. So a missing wait gives a wrong result every time.
#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

extern "C" size_t simulated_argument_bytes(const char* name);
extern "C" void simulate(const char* name, const unsigned* grid, const unsigned* block, const void* arguments);

using Work = std::function<void()>;

struct CUctx_st {};
struct CUgraph_st { std::vector<Work> nodes; };
struct CUgraphExec_st { std::vector<Work> nodes; };
struct CUmod_st { std::string image; };
struct CUfunc_st { std::string name; };
struct CUevent_st { CUstream stream = nullptr; size_t position = 0; };

struct CUstream_st {
  std::deque<Work> pending;
  size_t enqueued = 0, finished = 0;
  CUgraph capture = nullptr;
  bool invalidated = false;
};

namespace {

std::recursive_mutex state;  // never held while work runs, as an engine's double needs Python's lock
CUctx_st primary;
thread_local std::vector<CUcontext> contexts;
thread_local CUstream capturing = nullptr;
std::map<uintptr_t, size_t> device_memory, pinned_memory;
std::set<CUstream> streams;
size_t graphs = 0;
std::string calls, log_copy;

#define LOCK const std::lock_guard lock(state)
#define NEEDS_CONTEXT if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT
#define BREAKS_CAPTURE if (capturing) return capturing->invalidated = true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

int setting(const char* name, int usual) { return std::getenv(name) ? std::atoi(std::getenv(name)) : usual; }
size_t total_memory() { return size_t(setting("STAND_IN_MEMORY_MB", 8192)) << 20; }

void note(const std::string& call) {
  LOCK;
  calls += call + " ";
}

bool within(const std::map<uintptr_t, size_t>& blocks, uintptr_t address, size_t bytes) {
  LOCK;
  auto block = blocks.upper_bound(address);
  return block != blocks.begin() && (--block, address + bytes <= block->first + block->second);
}

size_t used_memory() {
  LOCK;
  size_t used = 0;
  for (const auto& block : device_memory) used += block.second;
  return used;
}

void* allocate(std::map<uintptr_t, size_t>& blocks, size_t bytes) {
  void* memory = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  std::memset(memory, 255, bytes);  // NaN, if it is read before it is written
  LOCK;
  blocks[uintptr_t(memory)] = bytes;
  return memory;
}

// The real driver may wait for pending work here, but does not promise to.
CUresult release(std::map<uintptr_t, size_t>& blocks, uintptr_t address) {
  NEEDS_CONTEXT;
  BREAKS_CAPTURE;
  LOCK;
  if (!blocks.count(address)) return CUDA_ERROR_INVALID_VALUE;
  std::memset(reinterpret_cast<void*>(address), 255, blocks[address]);
  blocks.erase(address), std::free(reinterpret_cast<void*>(address));
  return note("free"), CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, const std::string& name, Work work) {
  NEEDS_CONTEXT;
  LOCK;
  if (!streams.count(stream)) return CUDA_ERROR_INVALID_HANDLE;
  if (stream->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (stream->capture)
    stream->capture->nodes.push_back(work);
  else
    stream->pending.push_back(work), ++stream->enqueued, note(name);
  return CUDA_SUCCESS;
}

void run_until(CUstream stream, size_t position) {
  while (true) {
    Work work;
    {
      LOCK;
      if (stream->finished >= position) return;
      work = stream->pending.front(), stream->pending.pop_front(), ++stream->finished;
    }
    work();
  }
}

void copy_later(void* target, const void* source, size_t bytes) {
  for (const void* end : {static_cast<const void*>(target), source})
    if (!within(device_memory, uintptr_t(end), bytes) && !within(pinned_memory, uintptr_t(end), bytes))
      std::fputs("stand-in: a copy met memory that was freed while it was pending\n", stderr), std::abort();
  std::memcpy(target, source, bytes);
}

}  // namespace

// What the tests read.

extern "C" const char* stand_in_take_calls() {
  LOCK;
  log_copy = calls, calls.clear();
  return log_copy.c_str();
}

extern "C" size_t stand_in_live_objects() { return device_memory.size() + pinned_memory.size() + graphs + streams.size(); }
extern "C" int stand_in_holds(uintptr_t address, size_t bytes) { return within(device_memory, address, bytes); }
extern "C" int stand_in_is_capturing() { return capturing != nullptr; }
extern "C" void stand_in_note(const char* call) { note(call); }

// The device and its primary context.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_DRIVER", CUDA_VERSION), CUDA_SUCCESS; }
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }  // NVRTC asks, for its cache
CUresult cuDeviceGetCount(int* count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = 0, ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int length, CUdevice) { return std::snprintf(name, length, "CPU stand-in"), CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return *bytes = total_memory(), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int capability = setting("STAND_IN_CAPABILITY", 89);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability % 10; break;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = setting("STAND_IN_INTEGRATED", 0); break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = &primary, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { NEEDS_CONTEXT; return *device = 0, CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext* context) {
  NEEDS_CONTEXT;
  if (context) *context = contexts.back();
  return contexts.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxDetach(CUcontext) { return cuCtxPopCurrent(nullptr); }  // pycuda, when the process ends
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "refused by the stand-in", CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult status, const char** text) { return cuGetErrorString(status, text); }

// Memory.

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  NEEDS_CONTEXT;
  BREAKS_CAPTURE;
  if (!bytes) return CUDA_ERROR_INVALID_VALUE;
  if (used_memory() + bytes > total_memory()) return CUDA_ERROR_OUT_OF_MEMORY;
  return *address = CUdeviceptr(allocate(device_memory, bytes)), note("allocate"), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  NEEDS_CONTEXT;
  BREAKS_CAPTURE;
  return *address = allocate(pinned_memory, bytes), note("allocate"), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) { return release(device_memory, address); }
CUresult cuMemFreeHost(void* address) { return release(pinned_memory, uintptr_t(address)); }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  NEEDS_CONTEXT;
  return *total = total_memory(), *free = *total - used_memory(), CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL || !within(device_memory, address, 1)) return CUDA_ERROR_INVALID_VALUE;
  return *static_cast<int*>(value) = 0, CUDA_SUCCESS;
}

// Pinned memory is read when the copy runs. Pageable memory is staged at once, which may wait for the stream.
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  if (!within(device_memory, target, bytes)) return CUDA_ERROR_INVALID_VALUE;
  if (within(pinned_memory, uintptr_t(source), bytes))
    return enqueue(stream, "upload", [=] { copy_later(reinterpret_cast<void*>(target), source, bytes); });
  BREAKS_CAPTURE;
  const std::string staged(static_cast<const char*>(source), bytes);
  return enqueue(stream, "pageable-upload", [=] { std::memcpy(reinterpret_cast<void*>(target), staged.data(), bytes); });
}

// A copy into pageable memory is done when the call returns.
CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  if (!within(device_memory, source, bytes)) return CUDA_ERROR_INVALID_VALUE;
  if (within(pinned_memory, uintptr_t(target), bytes))
    return enqueue(stream, "download", [=] { copy_later(target, reinterpret_cast<void*>(source), bytes); });
  if (const CUresult status = cuStreamSynchronize(stream)) return status;
  return std::memcpy(target, reinterpret_cast<void*>(source), bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  if (!within(device_memory, target, bytes) || !within(device_memory, source, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, "copy", [=] { copy_later(reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), bytes); });
}

// Streams and events.

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  NEEDS_CONTEXT;
  LOCK;
  return streams.insert(*stream = new CUstream_st), CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  NEEDS_CONTEXT;
  LOCK;
  return streams.erase(stream) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;  // the object stays, for events that name it
}

CUresult cuStreamSynchronize(CUstream stream) {
  NEEDS_CONTEXT;
  if (stream == CU_STREAM_LEGACY) return note("wait-for-legacy-stream"), CUDA_SUCCESS;
  if (stream->capture) return stream->invalidated = true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return note("wait"), run_until(stream, stream->enqueued), CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) { NEEDS_CONTEXT; return *event = new CUevent_st, note("allocate"), CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { NEEDS_CONTEXT; return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { NEEDS_CONTEXT; return *event = {stream, stream->enqueued}, CUDA_SUCCESS; }

CUresult cuEventSynchronize(CUevent event) {
  BREAKS_CAPTURE;
  if (event->stream) run_until(event->stream, event->position);
  return note("wait"), CUDA_SUCCESS;
}

// Kernels. An engine's double enqueues itself as a host function.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  NEEDS_CONTEXT;
  BREAKS_CAPTURE;
  const char* bytes = static_cast<const char*>(image);
  if (std::memcmp(bytes, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  size_t sections;  // ELF64 keeps the offset of its section headers at byte 40, and they follow the names
  std::memcpy(&sections, bytes + 40, sizeof sections);
  return *module = new CUmod_st{std::string(bytes, sections)}, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (module->image.find(std::string(".text.") + name + '\0') == std::string::npos) return CUDA_ERROR_NOT_FOUND;
  return *function = new CUfunc_st{name}, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream stream, void** parameters, void**) {
  const unsigned threads = block_x * block_y * block_z;
  if (!grid_x || !grid_y || !grid_z || grid_y > 65535 || grid_z > 65535 || !threads || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  const std::array<unsigned, 3> grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
  const std::string arguments(static_cast<char*>(parameters[0]), simulated_argument_bytes(function->name.c_str()));
  return enqueue(stream, function->name, [=] { simulate(function->name.c_str(), grid.data(), block.data(), arguments.data()); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) { return enqueue(stream, "engine", [=] { function(data); }); }

// Graphs.

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  NEEDS_CONTEXT;
  if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  return stream->capture = new CUgraph_st, capturing = stream, note("capture"), CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  if (!stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  const bool invalidated = stream->invalidated;
  *graph = invalidated ? nullptr : stream->capture;
  stream->capture = nullptr, stream->invalidated = false, capturing = nullptr;
  return invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  LOCK;
  return *executable = new CUgraphExec_st{graph->nodes}, ++graphs, CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { LOCK; return delete executable, --graphs, CUDA_SUCCESS; }

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return enqueue(stream, "graph", [nodes = executable->nodes] { for (const Work& node : nodes) node(); });
}

// cuda-bindings finds every function through this one. Those above have the names of their latest versions.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult* result) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const std::string plain = std::strcmp(name, "cuGraphInstantiate") ? name : "cuGraphInstantiateWithFlags";
  *function = dlsym(self, (plain + "_v2").c_str());
  if (!*function) *function = dlsym(self, plain.c_str());
  if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
