// Every kernel's source under the simulator, by name.
#include <map>
#include <mutex>
#include <string>

#include "simulator.h"

#include "filtered_roi_align.cu"
#include "layers.cu"
#include "nms.cu"
#include "resize.cu"
#include "roi_align.cu"
#include "roi_align_sizes.h"

namespace {

struct Entry {
  size_t argument_bytes;
  std::function<void(const void*)> run;
};

template <typename Arguments>
Entry entry(void (*kernel)(Arguments)) {
  return {sizeof(Arguments), [kernel](const void* arguments) { kernel(*static_cast<const Arguments*>(arguments)); }};
}

#define KERNEL(name) {"diffdet_" #name, entry(diffdet::diffdet_##name)}
const std::map<std::string, Entry> kKernels = {
    KERNEL(roi_align_half), KERNEL(roi_align_half_fields), KERNEL(roi_align_float), KERNEL(roi_align_float_fields),
    KERNEL(nms_select),     KERNEL(nms_sort),              KERNEL(nms_compare),     KERNEL(nms_sweep),
    KERNEL(resize_table),   KERNEL(resize),                KERNEL(norm),            KERNEL(merge),
    KERNEL(max_pool),       KERNEL(stem_input),            KERNEL(filtered_roi_align),
};

}  // namespace

extern "C" size_t simulated_argument_bytes(const char* name) { return kKernels.at(name).argument_bytes; }

extern "C" void simulate(const char* name, const Dim* grid, const Dim* block, const void* arguments) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  const Entry& kernel = kKernels.at(name);
  simulator::launch(*grid, *block, [&] { kernel.run(arguments); });
}

extern "C" void plugin_roi_align_sizes(const DiffdetRoiAlign* args, diffdet::LaunchSizes* sizes) {
  *sizes = diffdet::launch_sizes(*args);
}

extern "C" void plugin_filtered_roi_align_sizes(const DiffdetFilteredRoiAlign* args, diffdet::LaunchSizes* sizes) {
  *sizes = diffdet::launch_sizes(*args);
}

extern "C" void simulated_iou(const diffdet::Box* a, const diffdet::Box* b, float* result, int count) {
  for (int i = 0; i < count; ++i) result[i] = diffdet::iou(a[i], b[i]);
}
