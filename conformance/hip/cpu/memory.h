// Memory. Device memory is a file, so that another process can open it.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <optional>
#include <string>

enum class Kind { kDevice, kImported, kHost, kRegistered };

struct Region {
  Kind kind;
  char* start;
  size_t bytes;
  // Whether running kernels and the host see each other's stores.
  bool coherent;
  int file = -1;
  // Of registered memory, which the device reaches at another address if it can be mapped twice.
  char* host = nullptr;
  uint32_t id = 0;
  int device = 0;
};

struct Handle {
  pid_t process;
  int file;
  ino_t inode;
  size_t bytes;
  bool coherent;
};

static std::mutex& regions_mutex = *new std::mutex;
// By device address.
static auto& regions = *new std::map<const char*, Region, std::greater<>>;

static std::optional<Region> region_at(const void* pointer) {
  const char* address = static_cast<const char*>(pointer);
  std::lock_guard lock(regions_mutex);
  const auto found = regions.lower_bound(address);
  if (found == regions.end() || address >= found->first + found->second.bytes) return {};
  return found->second;
}

static std::optional<Region> registered_at(const void* host) {
  std::lock_guard lock(regions_mutex);
  for (auto& [start, region] : regions) {
    if (region.host && host >= region.host && host < region.host + region.bytes) return region;
  }
  return {};
}

static void* add_region(Region region) {
  require(region.start != MAP_FAILED, hipErrorOutOfMemory);
  hipGetDevice(&region.device);
  std::lock_guard lock(regions_mutex);
  static uint32_t ids = 0;
  region.id = ++ids;
  return regions.insert_or_assign(region.start, region).first->second.start;
}

static char* map(int file, size_t bytes) {
  return static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

// STAND_IN_MIB is the size of the memory, which both GPUs have in common.
hipError_t hipMemGetInfo(size_t* free, size_t* total) API({
  const char* given = std::getenv("STAND_IN_MIB");
  *free = *total = given ? std::atol(given) << 20 : size_t(1) << 40;
  std::lock_guard lock(regions_mutex);
  for (auto& [start, region] : regions) {
    if (region.kind == Kind::kDevice) *free -= std::min(*free, region.bytes);
  }
})

static void* allocate(Kind kind, size_t bytes, bool coherent) {
  std::unique_lock lock(state);
  disturb_captures();
  lock.unlock();
  require(bytes <= size_t(16) << 30, hipErrorOutOfMemory);
  size_t free, total;
  hipMemGetInfo(&free, &total);
  require(kind != Kind::kDevice || bytes <= free, hipErrorOutOfMemory);
  const int file = memfd_create("hip-stand-in", MFD_CLOEXEC);
  require(ftruncate(file, bytes) == 0, hipErrorOutOfMemory);
  void* start = add_region({kind, map(file, bytes), bytes, coherent, file});
  // Nothing promises zeros.
  return std::memset(start, 0xee, std::min(bytes, size_t(64) << 10));
}

static void release(Kind kind, const void* start) {
  const auto region = region_at(start);
  require(region && region->start == start && region->kind == kind);
  wait_for_all_streams();
  std::lock_guard lock(regions_mutex);
  regions.erase(region->start);
  // Another process may have it open, and must not use it any more.
  if (kind == Kind::kDevice) fallocate(region->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, region->bytes);
  if (region->start != region->host) munmap(region->start, region->bytes);
  if (region->file >= 0) close(region->file);
}

// Kernels call this at each atomic access.
static void expect_coherent(const void* address) {
  const auto region = region_at(address);
  if (!region) undefined("a kernel uses a flag at an address that the GPU does not have");
  if (!region->coherent) undefined("a kernel uses a flag in coarse-grained memory");
}

hipError_t hipExtMallocWithFlags(void** out, size_t bytes, unsigned flags) API({
  const bool coherent = flags == hipDeviceMallocFinegrained || flags == hipDeviceMallocUncached;
  require(coherent || flags == hipDeviceMallocDefault);
  *out = allocate(Kind::kDevice, bytes, coherent);
})

hipError_t hipMalloc(void** out, size_t bytes) API(*out = allocate(Kind::kDevice, bytes, false))

hipError_t hipHostMalloc(void** out, size_t bytes, unsigned flags)
    API(*out = allocate(Kind::kHost, bytes, flags & hipHostMallocCoherent))

hipError_t hipFree(void* start) API(release(Kind::kDevice, start))
hipError_t hipHostFree(void* start) API(release(Kind::kHost, start))

hipError_t hipHostRegister(void* host, size_t bytes, unsigned flags) API({
  require(host && bytes && flags <= 15);
  require(!registered_at(host), hipErrorHostMemoryAlreadyRegistered);
  void* second = mremap(host, 0, bytes, MREMAP_MAYMOVE);
  char* start = static_cast<char*>(second == MAP_FAILED ? host : second);
  const bool coherent = !(flags & hipExtHostRegisterCoarseGrained);
  add_region({Kind::kRegistered, start, bytes, coherent, -1, static_cast<char*>(host)});
})

hipError_t hipHostUnregister(void* host) API({
  const auto region = registered_at(host);
  require(region && region->host == host, hipErrorHostMemoryNotRegistered);
  release(Kind::kRegistered, region->start);
})

hipError_t hipHostGetDevicePointer(void** out, void* host, unsigned flags) API({
  const auto region = registered_at(host);
  require(region && flags == 0);
  *out = region->start + (static_cast<char*>(host) - region->host);
})

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* out, const void* address) API({
  *out = {};
  if (const auto region = region_at(address)) {
    out->type = region->kind >= Kind::kHost ? hipMemoryTypeHost : hipMemoryTypeDevice;
    out->devicePointer = const_cast<void*>(address);
    out->device = region->device;
  } else if (registered_at(address)) {
    out->type = hipMemoryTypeHost;
    hipHostGetDevicePointer(&out->devicePointer, const_cast<void*>(address), 0);
  }
})

hipError_t hipPointerGetAttribute(void* out, hipPointer_attribute which, void* address) API({
  const auto region = region_at(address);
  require(region && which == HIP_POINTER_ATTRIBUTE_BUFFER_ID);
  *static_cast<uint32_t*>(out) = region->id;
})

hipError_t hipMemGetAddressRange(void** start, size_t* bytes, void* address) API({
  const auto region = region_at(address);
  require(region.has_value(), hipErrorNotFound);
  *start = region->start;
  *bytes = region->bytes;
})

// With ordinary host memory it waits for the stream, and so cannot be captured.
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind,
                          hipStream_t stream) LOCKED_API({
  const Work copy = [=] { std::memcpy(to, from, bytes); };
  stream = valid(stream);
  if (region_at(to) && region_at(from)) return submit(stream, copy);
  refuse_in_capture(stream, hipErrorStreamCaptureUnsupported);
  const Signal done = push(stream, copy);
  lock.unlock();
  await(done);
})

static ino_t inode_of(int file) {
  struct stat status = {};
  fstat(file, &status);
  return status.st_ino;
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* out, void* start) API({
  const auto region = region_at(start);
  require(region && region->start == start && region->kind == Kind::kDevice);
  require(!has_quirk("no-export"), hipErrorNotSupported);
  const int file = region->file;
  const Handle handle{getpid(), file, inode_of(file), region->bytes, region->coherent};
  std::memcpy(out, &handle, sizeof handle);
})

hipError_t hipIpcOpenMemHandle(void** out, hipIpcMemHandle_t bytes, unsigned flags) API({
  Handle handle;
  std::memcpy(&handle, &bytes, sizeof handle);
  require(flags == hipIpcMemLazyEnablePeerAccess);
  require(handle.process != getpid(), hipErrorInvalidContext);
  require(!has_quirk("no-import"), hipErrorInvalidDevicePointer);
  const auto path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(file >= 0 && inode_of(file) == handle.inode, hipErrorInvalidDevicePointer);
  *out = add_region({Kind::kImported, map(file, handle.bytes), handle.bytes, handle.coherent, file});
})

hipError_t hipIpcCloseMemHandle(void* start) API(release(Kind::kImported, start))

hsa_status_t hsa_amd_portable_export_dmabuf(const void* address, size_t bytes, int* file,
                                            uint64_t* offset) {
  const auto region = region_at(address);
  if (!region || region->kind != Kind::kDevice) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  *offset = static_cast<const char*>(address) - region->start;
  if (*offset + bytes > region->bytes) return HSA_STATUS_ERROR_INVALID_ALLOCATION;
  *file = fcntl(region->file, F_DUPFD_CLOEXEC, 0);
  return HSA_STATUS_SUCCESS;
}
