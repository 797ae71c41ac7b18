/* The `hip` plugin in the file PLUGIN, without its extensions. */

#include <dlfcn.h>
#include <stdint.h>

const void* anyccl_plugin_hip(uint32_t level) {
  const void* (*entry)(uint32_t) = dlsym(dlopen(PLUGIN, RTLD_NOW), "anyccl_plugin_hip");
  return entry(level);
}
