// A HIP runtime that forwards to CUDA's driver, and hiprtc to NVRTC, for tests only. Its one GPU
// is the primary context of CUDA's first. Streams, events, graphs and most codes are CUDA's own.

#include <cuda.h>
#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>
#include <nvrtc.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <mutex>
#include <set>
#include <utility>

#include "../hiprtc.h"

// The cuda plugin's ranks may count on the rest of the GPU for their own resident blocks.
constexpr int kShareOfMultiprocessors = 4;

static std::atomic<bool> started;
static thread_local hipError_t last_error;

static CUresult enter() {
  static CUcontext context;
  static const CUresult opened = [] {
    started = true;
    const CUresult result = cuInit(0);
    return result == CUDA_SUCCESS ? cuDevicePrimaryCtxRetain(&context, 0) : result;
  }();
  return opened == CUDA_SUCCESS ? cuCtxSetCurrent(context) : opened;
}

template <class Body>
static hipError_t api(Body body) {
  CUresult result = enter();
  if (result == CUDA_SUCCESS) result = body();
  return result == CUDA_SUCCESS ? hipSuccess : last_error = hipError_t(result);
}

#define FORWARD(...) \
  { return api([&] { return __VA_ARGS__; }); }

static CUresult first_only(int device) {
  return device == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

// HIP looks a stream up before it uses it, where CUDA trusts the caller.
static std::mutex streams_mutex;
static auto& streams = *new std::set<hipStream_t>{nullptr, hipStreamLegacy, hipStreamPerThread};

template <class Body>
static CUresult if_live(hipStream_t stream, Body body) {
  std::lock_guard lock(streams_mutex);
  return streams.count(stream) ? body() : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult create_stream(hipStream_t* out, unsigned flags) {
  const CUresult result = cuStreamCreate((CUstream*)out, flags);
  std::lock_guard lock(streams_mutex);
  if (result == CUDA_SUCCESS) streams.insert(*out);
  return result;
}

static int attribute(CUdevice_attribute which) {
  int value = 0;
  cuDeviceGetAttribute(&value, which, 0);
  return value;
}

static bool compile(_hiprtcProgram& program, const std::vector<std::string>& defines) {
  std::ifstream platform(PLATFORM);
  const std::string source =
      std::string(std::istreambuf_iterator<char>(platform), {}) + program.source;
  std::vector<const char*> names, headers;
  for (const std::string& name : program.header_names) names.push_back(name.c_str());
  for (const std::string& header : program.headers) headers.push_back(header.c_str());
  const int model = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  const std::string architecture = "--gpu-architecture=sm_" + std::to_string(model);
  std::vector<const char*> options = {architecture.c_str(), "--std=c++20", "--fmad=false",
                                      "--device-int128"};
  for (const std::string& define : defines) options.push_back(define.c_str());

  nvrtcProgram compiled;
  if (nvrtcCreateProgram(&compiled, source.c_str(), "anyccl.cu", names.size(), headers.data(),
                         names.data()) != NVRTC_SUCCESS)
    return false;
  const bool succeeded =
      nvrtcCompileProgram(compiled, options.size(), options.data()) == NVRTC_SUCCESS;
  size_t bytes = 0;
  std::string& out = succeeded ? program.code : program.log;
  (succeeded ? nvrtcGetCUBINSize : nvrtcGetProgramLogSize)(compiled, &bytes);
  out.resize(bytes);
  (succeeded ? nvrtcGetCUBIN : nvrtcGetProgramLog)(compiled, out.data());
  nvrtcDestroyProgram(&compiled);
  return succeeded;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t, void* value) {
  *static_cast<uint16_t*>(value) = 1;
  return started ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_NOT_INITIALIZED;
}

hsa_status_t hsa_amd_portable_export_dmabuf(const void* address, size_t bytes, int* file,
                                            uint64_t* offset) {
  const size_t page = getpagesize();
  *offset = CUdeviceptr(address) % page;
  const CUresult result = cuMemGetHandleForAddressRange(
      file, CUdeviceptr(address) - *offset, (*offset + bytes + page - 1) / page * page,
      CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  return result == CUDA_SUCCESS ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR;
}

const char* hipGetErrorString(hipError_t error) {
  const char* text = nullptr;
  cuGetErrorString(CUresult(error), &text);
  return text ? text : "unknown error";
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipRuntimeGetVersion(int* version) FORWARD(*version = HIP_VERSION, CUDA_SUCCESS)
hipError_t hipGetDeviceCount(int* count) FORWARD(*count = 1, CUDA_SUCCESS)
hipError_t hipGetDevice(int* device) FORWARD(*device = 0, CUDA_SUCCESS)
hipError_t hipSetDevice(int device) FORWARD(first_only(device))
hipError_t hipDeviceCanAccessPeer(int* can, int, int peer) FORWARD(*can = 0, first_only(peer))
hipError_t hipExtGetLinkTypeAndHopCount(int, int, uint32_t*, uint32_t*)
    FORWARD(CUDA_ERROR_INVALID_DEVICE)
hipError_t hipDeviceEnablePeerAccess(int, unsigned) FORWARD(CUDA_ERROR_INVALID_DEVICE)
hipError_t hipDeviceGetPCIBusId(char* text, int length, int device)
    FORWARD(cuDeviceGetPCIBusId(text, length, device))

hipError_t hipGetDeviceProperties(hipDeviceProp_t* out, int device) {
  return api([&] {
    *out = {};
    std::strcpy(out->gcnArchName, "gfx950-stand-in");
    out->warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
    out->multiProcessorCount =
        attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) / kShareOfMultiprocessors;
    out->clockRate = attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
    out->memoryClockRate = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    out->memoryBusWidth = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
    return cuDeviceGetName(out->name, sizeof out->name, device);
  });
}

hipError_t hipModuleLoadData(hipModule_t* out, const void* image)
    FORWARD(cuModuleLoadData((CUmodule*)out, image))
hipError_t hipModuleUnload(hipModule_t module) FORWARD(cuModuleUnload(CUmodule(module)))
hipError_t hipModuleGetFunction(hipFunction_t* out, hipModule_t module, const char* name)
    FORWARD(cuModuleGetFunction((CUfunction*)out, CUmodule(module), name))
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned thread_x, unsigned thread_y, unsigned thread_z,
                                 unsigned shared, hipStream_t stream, void** parameters,
                                 void** extra)
    FORWARD(extra ? CUDA_ERROR_NOT_SUPPORTED
                  : cuLaunchKernel(CUfunction(function), x, y, z, thread_x, thread_y, thread_z,
                                   shared, CUstream(stream), parameters, nullptr))

// The flags for portable and mapped memory are CUDA's, and all of its memory is coherent.
hipError_t hipExtMallocWithFlags(void** out, size_t bytes, unsigned)
    FORWARD(cuMemAlloc((CUdeviceptr*)out, bytes))
hipError_t hipFree(void* start) FORWARD(cuMemFree(CUdeviceptr(start)))
hipError_t hipHostMalloc(void** out, size_t bytes, unsigned flags)
    FORWARD(cuMemHostAlloc(out, bytes, flags & ~hipHostMallocCoherent))
hipError_t hipHostFree(void* start) FORWARD(cuMemFreeHost(start))
hipError_t hipHostRegister(void* host, size_t bytes, unsigned flags)
    FORWARD(cuMemHostRegister(host, bytes, flags))
hipError_t hipHostUnregister(void* host) FORWARD(cuMemHostUnregister(host))
hipError_t hipHostGetDevicePointer(void** out, void* host, unsigned flags)
    FORWARD(cuMemHostGetDevicePointer((CUdeviceptr*)out, host, flags))
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind,
                          hipStream_t stream)
    FORWARD(cuMemcpyAsync(CUdeviceptr(to), CUdeviceptr(from), bytes, CUstream(stream)))
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* out, void* start)
    FORWARD(cuIpcGetMemHandle((CUipcMemHandle*)out, CUdeviceptr(start)))
hipError_t hipIpcOpenMemHandle(void** out, hipIpcMemHandle_t handle, unsigned flags)
    FORWARD(cuIpcOpenMemHandle((CUdeviceptr*)out, __builtin_bit_cast(CUipcMemHandle, handle),
                               flags))
hipError_t hipIpcCloseMemHandle(void* start) FORWARD(cuIpcCloseMemHandle(CUdeviceptr(start)))

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* out, const void* address) {
  return api([&] {
    *out = {};
    CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                   CU_POINTER_ATTRIBUTE_MEMORY_TYPE};
    unsigned type = 0;
    void* found[] = {&out->devicePointer, &type};
    const CUresult result = cuPointerGetAttributes(2, which, found, CUdeviceptr(address));
    const hipMemoryType known = type == CU_MEMORYTYPE_HOST ? hipMemoryTypeHost : hipMemoryTypeDevice;
    out->type = out->devicePointer ? known : hipMemoryTypeUnregistered;
    return result;
  });
}

hipError_t hipPointerGetAttribute(void* out, hipPointer_attribute which, void* address)
    FORWARD(cuPointerGetAttribute(out, CUpointer_attribute(which), CUdeviceptr(address)))
hipError_t hipMemGetAddressRange(void** start, size_t* bytes, void* address)
    FORWARD(cuMemGetAddressRange((CUdeviceptr*)start, bytes, CUdeviceptr(address)))

hipError_t hipDeviceGetStreamPriorityRange(int* lowest, int* highest)
    FORWARD(*lowest = *highest = 0, CUDA_SUCCESS)
hipError_t hipStreamCreateWithPriority(hipStream_t* out, unsigned flags, int)
    FORWARD(create_stream(out, flags))
hipError_t hipExtStreamCreateWithCUMask(hipStream_t* out, uint32_t, const uint32_t*)
    FORWARD(create_stream(out, CU_STREAM_DEFAULT))
hipError_t hipStreamDestroy(hipStream_t stream)
    FORWARD(if_live(stream, [&] {
      streams.erase(stream);
      return cuStreamDestroy(CUstream(stream));
    }))
hipError_t hipStreamSynchronize(hipStream_t stream) FORWARD(cuStreamSynchronize(CUstream(stream)))
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags)
    FORWARD(cuStreamWaitEvent(CUstream(stream), CUevent(event), flags))
hipError_t hipEventCreateWithFlags(hipEvent_t* out, unsigned flags)
    FORWARD(cuEventCreate((CUevent*)out, flags))
hipError_t hipEventDestroy(hipEvent_t event) FORWARD(cuEventDestroy(CUevent(event)))
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream)
    FORWARD(cuEventRecord(CUevent(event), CUstream(stream)))
hipError_t hipEventQuery(hipEvent_t event) FORWARD(cuEventQuery(CUevent(event)))

// CUDA 13 has added the data of edges to two calls.
#if CUDA_VERSION >= 13000
#define NO_EDGE_DATA nullptr,
#else
#define NO_EDGE_DATA
#endif

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long* id, hipGraph_t* graph,
                                      const hipGraphNode_t** last, size_t* count)
    FORWARD(if_live(stream, [&] {
      return cuStreamGetCaptureInfo(CUstream(stream), (CUstreamCaptureStatus*)status,
                                    (cuuint64_t*)id, (CUgraph*)graph, (const CUgraphNode**)last,
                                    NO_EDGE_DATA count);
    }))
hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t* nodes,
                                              size_t count, unsigned flags)
    FORWARD(cuStreamUpdateCaptureDependencies(CUstream(stream), (CUgraphNode*)nodes,
                                              NO_EDGE_DATA count, flags))
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode)
    FORWARD(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode))
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode)
    FORWARD(cuStreamBeginCapture(CUstream(stream), CUstreamCaptureMode(mode)))
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* out)
    FORWARD(cuStreamEndCapture(CUstream(stream), (CUgraph*)out))
hipError_t hipGraphAddEventRecordNode(hipGraphNode_t* out, hipGraph_t graph,
                                      const hipGraphNode_t* after, size_t count, hipEvent_t event)
    FORWARD(cuGraphAddEventRecordNode((CUgraphNode*)out, CUgraph(graph), (const CUgraphNode*)after,
                                      count, CUevent(event)))
hipError_t hipGraphAddEventWaitNode(hipGraphNode_t* out, hipGraph_t graph,
                                    const hipGraphNode_t* after, size_t count, hipEvent_t event)
    FORWARD(cuGraphAddEventWaitNode((CUgraphNode*)out, CUgraph(graph), (const CUgraphNode*)after,
                                    count, CUevent(event)))
hipError_t hipUserObjectCreate(hipUserObject_t* out, void* data, hipHostFn_t destroy,
                               unsigned references, unsigned flags)
    FORWARD(cuUserObjectCreate((CUuserObject*)out, data, destroy, references, flags))
hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count,
                                    unsigned flags)
    FORWARD(cuGraphRetainUserObject(CUgraph(graph), CUuserObject(object), count, flags))
hipError_t hipGraphCreate(hipGraph_t* out, unsigned flags)
    FORWARD(cuGraphCreate((CUgraph*)out, flags))
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* out, hipGraph_t graph,
                                        unsigned long long flags)
    FORWARD(cuGraphInstantiateWithFlags((CUgraphExec*)out, CUgraph(graph), flags))
hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream)
    FORWARD(cuGraphLaunch(CUgraphExec(instance), CUstream(stream)))
hipError_t hipGraphDestroy(hipGraph_t graph) FORWARD(cuGraphDestroy(CUgraph(graph)))
hipError_t hipGraphExecDestroy(hipGraphExec_t instance)
    FORWARD(cuGraphExecDestroy(CUgraphExec(instance)))
