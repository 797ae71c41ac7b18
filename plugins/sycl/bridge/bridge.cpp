// SYCL's C++ interface as C functions, which src/bridge.rs declares. Each gives null, or the text
// of its failure, which lasts until the thread's next call. No exception leaves this file.

#include <sycl/sycl.hpp>

#include <sycl/backend/opencl.hpp>
#include <sycl/ext/oneapi/backend/level_zero.hpp>

#include <cstdio>
#include <memory>
#include <mutex>

#include "gate.h"

namespace experimental = sycl::ext::oneapi::experimental;
using sycl::aspect;

struct Device {
  sycl::device device;
  sycl::context context;
  std::vector<sycl::kernel> kernels;
  LevelZeroGate::Source gates;
};

struct Description {
  char name[128], pci_address[128];
  unsigned char uuid[16];
  bool is_gpu, is_level_zero, has_f64, reaches_all_memory, registers_memory;
};

namespace {

template <class Body>
const char* guarded(Body body) noexcept {
  thread_local char text[1024];
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(text, sizeof text, "%s", error.what());
    return text;
  } catch (...) {
    return "an unknown exception";
  }
}

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

// The runtime lists a GPU once for each back end. This keeps the first kind of device in that list,
// so that each has the number that dpctl and DLPack give it.
std::vector<sycl::device> devices() {
  auto all = sycl::device::get_devices();
  const auto is_gpu = [](const auto& device) { return device.is_gpu(); };
  require(std::none_of(all.begin(), all.end(), is_gpu) || all[0].is_gpu(),
          "the runtime lists another device before its GPUs; set ONEAPI_DEVICE_SELECTOR='*:gpu'");
  const auto differs = [&](const auto& device) {
    return device.get_backend() != all[0].get_backend() || device.is_gpu() != all[0].is_gpu();
  };
  all.erase(std::find_if(all.begin(), all.end(), differs), all.end());
  return all;
}

void describe(const sycl::device& device, Description& out) {
  namespace intel = sycl::ext::intel::info::device;
  std::snprintf(out.name, sizeof out.name, "%s",
                device.get_info<sycl::info::device::name>().c_str());
  if (device.has(aspect::ext_intel_pci_address)) {
    const std::string address = device.get_info<intel::pci_address>();
    std::snprintf(out.pci_address, sizeof out.pci_address, "%s", address.c_str());
  }
  if (device.has(aspect::ext_intel_device_info_uuid)) {
    std::copy_n(device.get_info<intel::uuid>().begin(), sizeof out.uuid, out.uuid);
  }
  out.is_gpu = device.is_gpu();
  out.is_level_zero = device.get_backend() == sycl::backend::ext_oneapi_level_zero;
  out.has_f64 = device.has(aspect::fp64);
  out.reaches_all_memory = device.has(aspect::usm_system_allocations);
#ifdef SYCL_EXT_ONEAPI_REGISTER_HOST_MEMORY
  out.registers_memory = device.has(aspect::ext_oneapi_register_host_memory);
#endif
}

// Barriers put the command in order even on an out-of-order queue, which is dpctl's default.
template <class Command>
void in_order(sycl::queue& queue, Command command) {
  const bool is_in_order = queue.is_in_order();
  if (!is_in_order) queue.ext_oneapi_submit_barrier();
  command();
  if (!is_in_order) queue.ext_oneapi_submit_barrier();
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default"))) const char*

EXPORT anyccl_sycl_count(uint32_t* count, bool* are_gpus) {
  return guarded([&] {
    const auto all = devices();
    *count = all.size();
    *are_gpus = !all.empty() && all[0].is_gpu();
  });
}

EXPORT anyccl_sycl_context_has(const sycl::context* context, uint32_t ordinal, bool* has) {
  return guarded([&] {
    const auto members = context->get_devices();
    *has = std::count(members.begin(), members.end(), devices().at(ordinal));
  });
}

// Without a context it takes the platform's default one, as PyTorch and dpctl do.
EXPORT anyccl_sycl_open(uint32_t ordinal, const sycl::context* context, Description* description,
                        Device** out) {
  return guarded([&] {
    const sycl::device device = devices().at(ordinal);
    const auto backend = device.get_backend();
    require(backend == sycl::backend::opencl || backend == sycl::backend::ext_oneapi_level_zero,
            "its back end is neither Level Zero nor OpenCL");
    require(device.has(aspect::usm_device_allocations) && device.has(aspect::usm_host_allocations),
            "it has no unified shared memory");
    const auto modes = device.get_info<sycl::info::device::single_fp_config>();
    require(std::count(modes.begin(), modes.end(), sycl::info::fp_config::denorm),
            "it flushes subnormal floats to zero, so its sums would differ from other ranks'");
    describe(device, *description);
    *out = new Device{device,
                      context ? *context : device.get_platform().ext_oneapi_get_default_context(),
                      {},
                      {}};
  });
}

EXPORT anyccl_sycl_close(Device* it) {
  return guarded([&] { delete it; });
}

// Adds the named kernels of a SPIR-V module to the device's list.
EXPORT anyccl_sycl_load(Device* it, const std::byte* spirv, size_t bytes, const char* const* names,
                        size_t count) {
  return guarded([&] {
    auto source = experimental::create_kernel_bundle_from_source(
        it->context, experimental::source_language::spirv, std::vector(spirv, spirv + bytes));
    auto bundle = experimental::build(source, {it->device});
    for (size_t i = 0; i < count; i++)
      it->kernels.push_back(bundle.ext_oneapi_get_kernel(names[i]));
  });
}

EXPORT anyccl_sycl_alloc(Device* it, bool on_host, size_t bytes, void** out) {
  return guarded([&] {
    const auto kind = on_host ? sycl::usm::alloc::host : sycl::usm::alloc::device;
    *out = sycl::aligned_alloc(256, bytes, it->device, it->context, kind);
    require(*out, "the runtime has no block of that size");
  });
}

EXPORT anyccl_sycl_free(Device* it, void* memory) {
  return guarded([&] { sycl::free(memory, it->context); });
}

#ifdef SYCL_EXT_ONEAPI_REGISTER_HOST_MEMORY
EXPORT anyccl_sycl_register_memory(Device* it, void* memory, size_t bytes) {
  return guarded([&] { experimental::register_host_memory(memory, bytes, it->context); });
}

EXPORT anyccl_sycl_unregister_memory(Device* it, void* memory) {
  return guarded([&] { experimental::unregister_host_memory(memory, it->context); });
}
#else
EXPORT anyccl_sycl_register_memory(Device*, void*, size_t) {
  return guarded([&] { require(false, "the runtime is too old"); });
}

EXPORT anyccl_sycl_unregister_memory(Device*, void*) {
  return guarded([&] { require(false, "the runtime is too old"); });
}
#endif

EXPORT anyccl_sycl_queue_create(Device* it, sycl::queue** out) {
  return guarded(
      [&] { *out = new sycl::queue(it->context, it->device, sycl::property::queue::in_order()); });
}

EXPORT anyccl_sycl_queue_destroy(sycl::queue* queue) {
  return guarded([&] { delete queue; });
}

EXPORT anyccl_sycl_queue_fits(Device* it, sycl::queue* queue, bool* fits) {
  return guarded(
      [&] { *fits = queue->get_context() == it->context && queue->get_device() == it->device; });
}

// A back end may collect commands until somebody waits for them, and a peer waits for none.
EXPORT anyccl_sycl_flush(sycl::queue* queue) {
  return guarded([&] {
    if (queue->get_backend() != sycl::backend::opencl) return queue->ext_oneapi_prod();
    // In the releases of 2025, that call is `clFinish`, which would wait for the peer.
    const cl_command_queue native = sycl::get_native<sycl::backend::opencl>(*queue);
    // SYCL keeps a reference of its own.
    OpenCl::get().release_queue(native);
    OpenCl::get().flush(native);
  });
}

EXPORT anyccl_sycl_launch(Device* it, sycl::queue* queue, uint32_t kernel, const void* argument,
                          size_t bytes, size_t items) {
  return guarded([&] {
    in_order(*queue, [&] {
      queue->submit([&](sycl::handler& handler) {
        handler.set_arg(0, experimental::raw_kernel_arg(argument, bytes));
        handler.parallel_for(sycl::range<1>(items), it->kernels.at(kernel));
      });
    });
  });
}

EXPORT anyccl_sycl_copy(sycl::queue* queue, void* to, const void* from, size_t bytes) {
  return guarded([&] { in_order(*queue, [&] { queue->memcpy(to, from, bytes); }); });
}

EXPORT anyccl_sycl_event_record(sycl::queue* queue, sycl::event** out) {
  return guarded([&] { *out = new sycl::event(queue->ext_oneapi_submit_barrier()); });
}

EXPORT anyccl_sycl_event_destroy(sycl::event* event) {
  return guarded([&] { delete event; });
}

EXPORT anyccl_sycl_event_query(const sycl::event* event, bool* is_complete) {
  return guarded([&] {
    *is_complete = event->get_info<sycl::info::event::command_execution_status>() ==
                   sycl::info::event_command_status::complete;
  });
}

EXPORT anyccl_sycl_event_synchronize(const sycl::event* event) {
  return guarded([&] { sycl::event(*event).wait(); });
}

EXPORT anyccl_sycl_event_wait(sycl::queue* queue, const sycl::event* event) {
  return guarded([&] { queue->ext_oneapi_submit_barrier({*event}); });
}

EXPORT anyccl_sycl_gate_create(Device* it, Gate** out) {
  return guarded([&] {
    if (it->device.get_backend() == sycl::backend::opencl)
      *out = new OpenClGate;
    else
      *out = new LevelZeroGate(it->context, it->gates);
  });
}

EXPORT anyccl_sycl_gate_destroy(Gate* gate) {
  return guarded([&] { delete gate; });
}

EXPORT anyccl_sycl_gate_close(Device* it, Gate* gate) {
  return guarded([&] { gate->opening = gate->close(it->context); });
}

// Holds the queue until `gate_open`, which may come at any time. The barrier stays the gate's own.
EXPORT anyccl_sycl_gate_hold(Gate* gate, sycl::queue* queue, const sycl::event** barrier) {
  return guarded([&] {
    gate->barrier = queue->ext_oneapi_submit_barrier({gate->opening});
    *barrier = &gate->barrier;
  });
}

EXPORT anyccl_sycl_gate_open(Gate* gate) {
  return guarded([&] { gate->open(); });
}
