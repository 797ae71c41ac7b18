// An event that the host completes. SYCL has none, so it is made in the back end's own interface.

#include "native.h"

struct Gate {
  // What `close` gave, and the barrier that waits for that. Once the barrier is complete, the gate
  // can be closed again.
  sycl::event opening, barrier;

  virtual ~Gate() = default;
  // Gives an event that is not complete until the next `open`.
  virtual sycl::event close(const sycl::context& context) = 0;
  // Takes no lock of SYCL's, which a thread that waits for the queue may hold.
  virtual void open() = 0;
};

class OpenClGate : public Gate {
  const OpenCl& api = OpenCl::get();
  cl_event event = nullptr;

 public:
  ~OpenClGate() override {
    if (event) api.release.ignoring_failure(event);
  }

  sycl::event close(const sycl::context& context) override {
    if (event) api.release(std::exchange(event, nullptr));
    const cl_context native = sycl::get_native<sycl::backend::opencl>(context);
    cl_int code;
    event = api.create(native, &code);
    api.release_context(native);
    if (!event) throw std::runtime_error("clCreateUserEvent gave " + std::to_string(code));
    return sycl::make_event<sycl::backend::opencl>({event}, context);
  }

  void open() override { api.set_status(event, CL_COMPLETE); }
};

// Intel's runtime comes without ze_api.h, so this declares the little that it needs.
class LevelZeroGate : public Gate {
  static constexpr auto kBackend = sycl::backend::ext_oneapi_level_zero;
  static constexpr uint32_t kPoolSize = 256, kHostVisible = 1, kHostScope = 4;

  // ze_event_pool_desc_t
  struct PoolDescription {
    uint32_t type = 0x10;
    const void* next = nullptr;
    uint32_t flags = kHostVisible, count = kPoolSize;
  };

  // ze_event_desc_t. With the host's scope, a wait drops what the device's caches hold of host
  // memory.
  struct EventDescription {
    uint32_t type = 0x11;
    const void* next = nullptr;
    uint32_t index = 0, signal = kHostScope, wait = kHostScope;
  };

  struct Api {
    const char* library = "libze_loader.so.1";
    Native<ze_context_handle_t, const PoolDescription*, uint32_t, void*, void**> create_pool{
        library, "zeEventPoolCreate"};
    Native<void*> destroy_pool{library, "zeEventPoolDestroy"};
    Native<void*, const EventDescription*, ze_event_handle_t*> create{library, "zeEventCreate"};
    Native<ze_event_handle_t> destroy{library, "zeEventDestroy"};
    Native<ze_event_handle_t> reset{library, "zeEventHostReset"};
    Native<ze_event_handle_t> signal{library, "zeEventHostSignal"};
  };

  static const Api& load() {
    static const Api api;
    return api;
  }

  const Api& api = load();
  std::shared_ptr<void> pool;
  ze_event_handle_t event = nullptr;

 public:
  // The pool that a device's next gate comes from. It lasts as long as any of its gates.
  struct Source {
    std::mutex lock;
    std::weak_ptr<void> pool;
    uint32_t used = 0;
  };

  LevelZeroGate(const sycl::context& context, Source& source) {
    const std::lock_guard guard(source.lock);
    if (source.used < kPoolSize) pool = source.pool.lock();
    if (!pool) {
      const PoolDescription description;
      void* native;
      api.create_pool(sycl::get_native<kBackend>(context), &description, 0, nullptr, &native);
      pool.reset(native, [](void* native) { load().destroy_pool.ignoring_failure(native); });
      source.pool = pool;
      source.used = 0;
    }
    EventDescription description;
    description.index = source.used++;
    api.create(pool.get(), &description, &event);
  }

  ~LevelZeroGate() override {
    opening = barrier = {};
    api.destroy.ignoring_failure(event);
  }

  sycl::event close(const sycl::context& context) override {
    api.reset(event);
    return sycl::make_event<kBackend>({event, sycl::ext::oneapi::level_zero::ownership::keep},
                                      context);
  }

  void open() override { api.signal(event); }
};
