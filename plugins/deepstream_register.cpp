// Registers the TensorRT plugin as soon as this library is loaded, if the plugin's library lies beside it.
// DeepStream and Triton only dlopen what they are given, and the plugin's library registers nothing by itself.
#include <NvInferRuntime.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <string>

namespace {

__attribute__((constructor)) void register_plugin() {
  Dl_info self;
  if (!dladdr(reinterpret_cast<void*>(&register_plugin), &self)) return;
  const std::string this_library = self.dli_fname;
  const std::string plugin = this_library.substr(0, this_library.rfind('/') + 1) + "libdiffdet_plugins.so";
  if (access(plugin.c_str(), F_OK) != 0) return;

  // By name, since the host may have loaded TensorRT without sharing its symbols.
  const std::string tensorrt = "libnvinfer.so." + std::to_string(NV_TENSORRT_MAJOR);
  void* handle = dlopen(tensorrt.c_str(), RTLD_LAZY);
  const auto get_registry = reinterpret_cast<decltype(&getPluginRegistry)>(handle ? dlsym(handle, "getPluginRegistry") : nullptr);
  if (!get_registry || !get_registry()->loadLibrary(plugin.c_str()))
    std::fprintf(stderr, "diffdet: cannot register %s with %s\n", plugin.c_str(), tensorrt.c_str());
}

}  // namespace
