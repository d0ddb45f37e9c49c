// Gives the box parser the rows on standard input, as nvinfer would, and prints its objects.
// The one argument is the number of fields in a row. There are two classes, with the thresholds 0 and 0.5.
#include <nvdsinfer_custom_impl.h>

#include <cstdio>
#include <cstdlib>

extern "C" bool NvDsInferParseDiffdet(const std::vector<NvDsInferLayerInfo>&, const NvDsInferNetworkInfo&,
                                      const NvDsInferParseDetectionParams&, std::vector<NvDsInferObjectDetectionInfo>&);

template <typename Object>
auto angle_of(const Object& object, int) -> decltype(object.rotation_angle) { return object.rotation_angle; }
template <typename Object>
float angle_of(const Object&, long) { return 0; }

int main(int, char** argv) {
  std::vector<float> values;
  for (float value; std::scanf("%f", &value) == 1;) values.push_back(value);
  const unsigned fields = std::atoi(argv[1]), count = values.size();
  NvDsInferLayerInfo layer{};
  layer.dataType = FLOAT;
  layer.inferDims = {2, {count / fields, fields}, count};
  layer.layerName = "output0";
  layer.buffer = values.data();
  NvDsInferParseDetectionParams parameters;
  parameters.numClassesConfigured = 2;
  parameters.perClassPreclusterThreshold = {0, 0.5};

  std::vector<NvDsInferObjectDetectionInfo> objects;
  if (!NvDsInferParseDiffdet({layer}, {640, 512, 3}, parameters, objects)) return 1;
  for (const auto& own : objects)
    std::printf("%f %f %f %f %f %f %u\n", own.left, own.top, own.width, own.height, angle_of(own, 0),
                own.detectionConfidence, own.classId);
}
