// Calls into the back ends, without linking to either.

#include <dlfcn.h>

// A function of a back end, whose library the runtime has loaded already.
template <class... Arguments>
class Native {
  const char* name;
  int32_t (*function)(Arguments...);

 public:
  Native(const char* library, const char* name)
      : name(name), function(reinterpret_cast<decltype(function)>(find(library, name))) {}

  static void* find(const char* library, const char* name) {
    void* file = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = file ? dlsym(file, name) : nullptr;
    if (!symbol)
      throw std::runtime_error(std::string(library) + " is not loaded, or lacks " + name);
    return symbol;
  }

  void operator()(Arguments... arguments) const {
    if (const int32_t code = function(arguments...))
      throw std::runtime_error(std::string(name) + " gave " + std::to_string(code));
  }

  // For destructors.
  void ignoring_failure(Arguments... arguments) const noexcept { function(arguments...); }
};

struct OpenCl {
  const char* library = "libOpenCL.so.1";
  decltype(&clCreateUserEvent) create =
      reinterpret_cast<decltype(create)>(Native<>::find(library, "clCreateUserEvent"));
  Native<cl_event, cl_int> set_status{library, "clSetUserEventStatus"};
  Native<cl_event> release{library, "clReleaseEvent"};
  Native<cl_context> release_context{library, "clReleaseContext"};
  Native<cl_command_queue> flush{library, "clFlush"};
  Native<cl_command_queue> release_queue{library, "clReleaseCommandQueue"};

  static const OpenCl& get() {
    static const OpenCl api;
    return api;
  }
};
