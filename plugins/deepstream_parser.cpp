// DeepStream's box parser for a model from `diffdet package`. NMS is in the model, so this only copies rows.
#include <nvdsinfer_custom_impl.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <type_traits>

namespace {

constexpr unsigned kUprightFields = 6;   // x1, y1, x2, y2, score, class
constexpr unsigned kOrientedFields = 7;  // cx, cy, w, h, score, class, angle
constexpr float kQuarterTurn = 1.57079633f;

template <typename Object, typename = void>
constexpr bool kHasAngle = false;
template <typename Object>
constexpr bool kHasAngle<Object, std::void_t<decltype(Object::rotation_angle)>> = true;

bool refuse(const char* cause) {
  std::fprintf(stderr, "diffdet: %s\n", cause);
  return false;
}

template <typename Object>
void set_edges(Object& object, float left, float top, float right, float bottom) {
  object.left = left;
  object.top = top;
  object.width = right - left;
  object.height = bottom - top;
}

template <typename Object>
void set_oriented(Object& object, const float* row, const NvDsInferNetworkInfo& network) {
  const float x = row[0], y = row[1];
  float half_w = row[2] / 2, half_h = row[3] / 2, angle = row[6];
  if constexpr (kHasAngle<Object>) {
    // DeepStream clips and tracks the rectangle before its rotation, so take the one that turns least.
    if (std::abs(angle) > kQuarterTurn / 2) {
      std::swap(half_w, half_h);
      angle -= std::copysign(kQuarterTurn, angle);
    }
    set_edges(object, x - half_w, y - half_h, x + half_w, y + half_h);
    object.rotation_angle = angle;
  } else {  // the upright hull, within the input
    const float cosine = std::abs(std::cos(angle)), sine = std::abs(std::sin(angle));
    const float reach_x = half_w * cosine + half_h * sine, reach_y = half_w * sine + half_h * cosine;
    const auto within = [](float value, unsigned limit) { return std::clamp(value, 0.0f, static_cast<float>(limit)); };
    set_edges(object, within(x - reach_x, network.width), within(y - reach_y, network.height),
              within(x + reach_x, network.width), within(y + reach_y, network.height));
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) bool NvDsInferParseDiffdet(
    const std::vector<NvDsInferLayerInfo>& layers, const NvDsInferNetworkInfo& network,
    const NvDsInferParseDetectionParams& parameters, std::vector<NvDsInferObjectDetectionInfo>& objects) {
  if (layers.size() != 1 || layers[0].dataType != FLOAT || !layers[0].buffer || layers[0].inferDims.numDims < 2)
    return refuse("the model must have one float output; use model.onnx from 'diffdet package'");
  const NvDsInferDims& dims = layers[0].inferDims;
  const unsigned rows = dims.d[dims.numDims - 2], fields = dims.d[dims.numDims - 1];
  if (fields != kUprightFields && fields != kOrientedFields)
    return refuse("the output's rows must have 6 or 7 fields; use model.onnx from 'diffdet package'");

  const auto& thresholds = parameters.perClassPreclusterThreshold;
  for (unsigned index = 0; index < rows; ++index) {
    const float* row = static_cast<const float*>(layers[0].buffer) + index * fields;
    const float score = row[4];
    if (std::isnan(score)) return refuse("the model's output is not finite; run 'diffdet calibrate', or use fp32");
    if (score <= 0) break;  // the rest is padding

    NvDsInferObjectDetectionInfo object{};
    object.classId = static_cast<unsigned>(row[5]);
    object.detectionConfidence = score;
    if (object.classId >= parameters.numClassesConfigured) continue;
    if (object.classId < thresholds.size() && score < thresholds[object.classId]) continue;
    if (fields == kOrientedFields)
      set_oriented(object, row, network);
    else
      set_edges(object, row[0], row[1], row[2], row[3]);
    objects.push_back(object);
  }
  return true;
}

static_assert(std::is_same_v<decltype(&NvDsInferParseDiffdet), NvDsInferParseCustomFunc>);
