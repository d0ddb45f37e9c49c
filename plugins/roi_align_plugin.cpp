// The TensorRT plugin MultiLevelRoiAlign, in the namespace "diffdet".
//
// Inputs: FP32 boxes (batch, n, 5), then one FP16 or FP32 map (batch, h, w, c) per stride.
// Output: (batch, n, bins * bins, c), of the maps' type. Fields are those of DiffdetRoiAlign.
//
// With the field `dynamic` it also filters the RoIs, in FP16. Three more inputs follow the maps: `narrow` and `widen`,
// each (batch * n, c * dynamic), and the `parameters` of DiffdetFilteredRoiAlign.
#include <NvInferRuntime.h>
#include <NvInferVersion.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <new>
#include <numeric>
#include <string>

#include "roi_align_launch.h"

#define DIFFDET_API extern "C" __attribute__((visibility("default")))

namespace {

using namespace nvinfer1;

constexpr const char* kName = "MultiLevelRoiAlign";
constexpr const char* kVersion = "1";
constexpr const char* kNamespace = "diffdet";

ILoggerFinder* logger_finder = nullptr;

int32_t report(const char* failure) noexcept {
  if (!failure) return 0;
  if (ILogger* logger = logger_finder ? logger_finder->findLogger() : nullptr)
    logger->log(ILogger::Severity::kERROR, (std::string(kName) + ": " + failure).c_str());
  return 1;
}

int64_t volume(const PluginTensorDesc& tensor) {
  return std::accumulate(tensor.dims.d, tensor.dims.d + tensor.dims.nbDims, int64_t{1}, std::multiplies<>());
}

struct Settings {
  int32_t strides[DIFFDET_MAX_LEVELS] = {}, levels = 0, bins = 7, samples = 2, orientations = 1, dynamic = 0;
  float finest = 56;

  std::array<PluginField, 6> fields() const {
    return {{{"strides", strides, PluginFieldType::kINT32, levels},
             {"bins", &bins, PluginFieldType::kINT32, 1},
             {"samples", &samples, PluginFieldType::kINT32, 1},
             {"orientations", &orientations, PluginFieldType::kINT32, 1},
             {"finest", &finest, PluginFieldType::kFLOAT32, 1},
             {"dynamic", &dynamic, PluginFieldType::kINT32, 1}}};
  }

  const char* read(const PluginField& given) {
    if (!given.name || !given.data) return "a field has no name or no data";
    if (!std::strcmp(given.name, "strides")) levels = std::clamp<int32_t>(given.length, 1, DIFFDET_MAX_LEVELS);
    for (const PluginField& field : fields()) {
      if (std::strcmp(given.name, field.name)) continue;
      if (given.type != field.type || given.length != field.length) return "a field has the wrong type or length";
      std::memcpy(const_cast<void*>(field.data), given.data, 4 * field.length);
      return nullptr;
    }
    return "a field is unknown";
  }

  DiffdetRoiAlign arguments() const {
    DiffdetRoiAlign args{};
    for (int i = 0; i < levels; ++i) args.levels[i] = {nullptr, 1, 1, float(strides[i])};
    args.level_count = levels, args.bins = bins, args.samples = samples;
    args.orientations = orientations, args.channels = 8, args.finest = finest;
    return args;
  }
};

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
 public:
  explicit Plugin(const Settings& settings) : settings_(settings), fields_(settings_.fields()) {
    collection_.nbFields = fields_.size();
    collection_.fields = fields_.data();
  }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(settings_); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }
  int32_t getNbOutputs() const noexcept override { return 1; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType* inputs, int32_t count) const noexcept override {
    if (report(wrong_count(count))) return 1;
    outputs[0] = inputs[1];
    return 0;
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t, DimsExprs* outputs,
                          int32_t, IExprBuilder& builder) noexcept override {
    if (report(wrong_count(count))) return 1;
    if (inputs[0].nbDims != 3 || inputs[1].nbDims != 4) return report("boxes need 3 axes and maps 4");
    outputs[0].nbDims = 4;
    outputs[0].d[0] = inputs[0].d[0];
    outputs[0].d[1] = inputs[0].d[1];
    outputs[0].d[2] = builder.constant(settings_.bins * settings_.bins);
    outputs[0].d[3] = inputs[1].d[3];
    return 0;
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t, int32_t) noexcept override {
    const PluginTensorDesc& tensor = tensors[position].desc;
    if (tensor.format != TensorFormat::kLINEAR) return false;
    if (position > 1) return tensor.type == tensors[1].desc.type;
    if (position == 0) return tensor.type == DataType::kFLOAT;
    return tensor.type == DataType::kHALF || (tensor.type == DataType::kFLOAT && !settings_.dynamic);
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t count, const DynamicPluginTensorDesc*, int32_t) noexcept override {
    return report(wrong_count(count));
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t count, const PluginTensorDesc*, int32_t) noexcept override {
    if (report(wrong_count(count))) return 1;
    if (inputs[0].dims.nbDims != 3 || inputs[0].dims.d[2] != 5) return report("boxes must be (batch, n, 5)");
    for (int i = 1; i <= settings_.levels; ++i) {
      const Dims& dims = inputs[i].dims;
      if (dims.nbDims != 4 || dims.d[0] != inputs[0].dims.d[0] || dims.d[3] != inputs[1].dims.d[3])
        return report("maps must be (batch, h, w, c), with the boxes' batch and one channel count");
    }
    if (!settings_.dynamic) return 0;
    const int64_t boxes = inputs[0].dims.d[0] * inputs[0].dims.d[1], channels = inputs[1].dims.d[3];
    const int64_t matrix = channels * settings_.dynamic, parameters = 2 * (matrix + settings_.dynamic + channels);
    const PluginTensorDesc* filter = inputs + settings_.levels + 1;
    const bool fits = volume(filter[0]) == boxes * matrix && volume(filter[1]) == boxes * matrix && volume(filter[2]) == parameters;
    return fits ? 0 : report("the matrices or the parameters do not fit the boxes, the channels and `dynamic`");
  }

  int32_t enqueue(const PluginTensorDesc* descs, const PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void*, cudaStream_t stream) noexcept override {
    DiffdetRoiAlign args = settings_.arguments();
    for (int i = 0; i < args.level_count; ++i) {
      args.levels[i].data = inputs[i + 1];
      args.levels[i].height = descs[i + 1].dims.d[1];
      args.levels[i].width = descs[i + 1].dims.d[2];
    }
    args.boxes = static_cast<const float*>(inputs[0]);
    args.output = outputs[0];
    args.batch = descs[0].dims.d[0];
    args.boxes_per_image = descs[0].dims.d[1];
    args.channels = descs[1].dims.d[3];
    args.half = descs[1].type == DataType::kHALF;
    if (!settings_.dynamic) return report(diffdet::launch_roi_align(args, stream));
    const void* const* filter = inputs + settings_.levels + 1;
    const DiffdetFilteredRoiAlign filtered{args, filter[0], filter[1], filter[2], settings_.dynamic, args.channels * settings_.dynamic};
    return report(diffdet::launch_filtered_roi_align(filtered, stream));
  }

 private:
  const char* wrong_count(int32_t inputs) const {
    if (inputs == settings_.levels + (settings_.dynamic ? 4 : 1)) return nullptr;
    return "the inputs must be the boxes, one map per stride and, with `dynamic`, two matrices and the parameters";
  }

  const Settings settings_;
  const std::array<PluginField, 6> fields_;
  PluginFieldCollection collection_;
};

class Creator final : public IPluginCreatorV3One {
 public:
  Creator() : fields_(Settings().fields()) {
    for (PluginField& field : fields_) field.data = nullptr;
    collection_.nbFields = fields_.size();
    collection_.fields = fields_.data();
  }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* given, TensorRTPhase) noexcept override {
    Settings settings;
    for (int i = 0; given && i < given->nbFields; ++i)
      if (report(settings.read(given->fields[i]))) return nullptr;
    return report(diffdet::invalid(settings.arguments())) ? nullptr : new (std::nothrow) Plugin(settings);
  }

  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

 private:
  std::array<PluginField, 6> fields_;
  PluginFieldCollection collection_;
};

}  // namespace

// The major version of the TensorRT headers used. The library serves only that version.
DIFFDET_API int diffdet_tensorrt_major() { return NV_TENSORRT_MAJOR; }

// The entry points of IPluginRegistry::loadLibrary(). Loading the library registers nothing by itself.
DIFFDET_API void setLoggerFinder(ILoggerFinder* finder) { logger_finder = finder; }

DIFFDET_API IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static Creator creator;
  static IPluginCreatorInterface* const creators[] = {&creator};
  count = 1;
  return creators;
}
