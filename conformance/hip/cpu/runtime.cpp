// A HIP runtime with two GPUs that are made of the CPU's threads, for tests only.
//
// It keeps the rules of HIP's documentation and of ROCm 6's source, most of all the awkward ones.
// What the real runtime refuses, it refuses. What would be undefined there ends the process.

#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>

constexpr int kDevices = 2;

// Guards streams, events and graphs. No call holds it while it waits.
static std::mutex& state = *new std::mutex;
static std::atomic<bool> started;
static thread_local int current_device;
static thread_local hipError_t last_error;
static thread_local bool in_destructor;

[[noreturn]] static void undefined(const char* what) {
  std::fprintf(stderr, "HIP stand-in: %s\n", what);
  std::abort();
}

// The first call starts the runtime, and a failure stays until the thread asks for it.
template <class Body>
static hipError_t api(Body body) {
  if (in_destructor) undefined("a user object's destructor calls HIP");
  started = true;
  try {
    body();
    return hipSuccess;
  } catch (hipError_t error) {
    return last_error = error;
  }
}

#define API(...) \
  { return api([&] { __VA_ARGS__; }); }
#define LOCKED_API(...) API(std::unique_lock lock(state); __VA_ARGS__)

static void require(bool condition, hipError_t error = hipErrorInvalidValue) {
  if (!condition) throw error;
}

static int valid_device(int device) {
  require(device >= 0 && device < kDevices, hipErrorInvalidDevice);
  return device;
}

// STAND_IN_QUIRKS may list `no-export` and `no-import` for IPC, `pcie` in place of xGMI, and
// `only-0` or `only-1` to hide the other GPU.
static bool has_quirk(const char* name) {
  const char* all = std::getenv("STAND_IN_QUIRKS");
  return all && std::strstr(all, name);
}

static int physical(int device) { return valid_device(device) + has_quirk("only-1"); }

#include "streams.h"
#include "graphs.h"
#include "memory.h"
#include "modules.h"

hsa_status_t hsa_system_get_info(hsa_system_info_t, void* value) {
  if (!started) return HSA_STATUS_ERROR_NOT_INITIALIZED;
  *static_cast<uint16_t*>(value) = 1;
  return HSA_STATUS_SUCCESS;
}

const char* hipGetErrorString(hipError_t) { return "the stand-in refuses"; }
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipRuntimeGetVersion(int* version) API(*version = HIP_VERSION)
hipError_t hipGetDeviceCount(int* count) API(*count = has_quirk("only-") ? 1 : kDevices)
hipError_t hipGetDevice(int* device) API(*device = current_device)
hipError_t hipSetDevice(int device) API(current_device = valid_device(device))

hipError_t hipGetDeviceProperties(hipDeviceProp_t* out, int device) API({
  *out = {};
  std::strcpy(out->name, "Stand-in on the CPU");
  std::strcpy(out->gcnArchName, "gfx942:sramecc+:xnack-");
  out->uuid.bytes[0] = physical(device);
  out->warpSize = 64;
  out->multiProcessorCount = 4;
  out->clockRate = 2'100'000;
  out->memoryClockRate = 1'300'000;
  out->memoryBusWidth = 8192;
})

hipError_t hipDeviceGetPCIBusId(char* text, int length, int device)
    API(std::snprintf(text, length, "FFFF:%02X:00.0", physical(device)))

hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer)
    API(*can = valid_device(device) != valid_device(peer))

hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t* type, uint32_t* hops) API({
  require(valid_device(device) != valid_device(peer));
  *type = has_quirk("pcie") ? HSA_AMD_LINK_INFO_TYPE_PCIE : HSA_AMD_LINK_INFO_TYPE_XGMI;
  *hops = 1;
})

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) LOCKED_API({
  static bool enabled[kDevices];
  require(flags == 0);
  require(valid_device(peer) != current_device, hipErrorInvalidDevice);
  require(!std::exchange(enabled[current_device], true), hipErrorPeerAccessAlreadyEnabled);
})
