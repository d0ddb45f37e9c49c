// Shapes, formats, serialisation and enqueue of the TensorRT plugin, against TensorRT's own headers.
#include <NvInferRuntime.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

using namespace nvinfer1;
extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count);

namespace {

int failures = 0, checks = 0;
#define CHECK(condition) (++checks, (condition) || (std::printf("line %d: %s\n", __LINE__, #condition), ++failures, false))

// Test doubles: every dimension is a constant.
struct DimensionDouble : IDimensionExpr, apiv::VDimensionExpr {
  explicit DimensionDouble(int64_t value) : value(value) { mImpl = this; }
  ~DimensionDouble() noexcept override = default;
  bool isConstant() const override { return true; }
  int64_t getConstantValue() const override { return value; }
  bool isSizeTensor() const override { return false; }
  int64_t value;
};

struct BuilderDouble : IExprBuilder, apiv::VExprBuilder {
  BuilderDouble() { mImpl = this; }
  ~BuilderDouble() noexcept override = default;
  const IDimensionExpr* constant(int64_t value) override { return &made.emplace_back(value); }
  const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&, const IDimensionExpr&) override { return nullptr; }
  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&, const IDimensionExpr&) override { return nullptr; }
  DimsExprs dims(std::vector<int64_t> values) {
    DimsExprs result{};
    for (int64_t value : values) result.d[result.nbDims++] = constant(value);
    return result;
  }
  std::deque<DimensionDouble> made;
};

using Plugin = std::unique_ptr<IPluginV3>;

Plugin create(const std::vector<PluginField>& fields, TensorRTPhase phase = TensorRTPhase::kBUILD) {
  int32_t count = 0;
  auto* creator = static_cast<IPluginCreatorV3One*>(getCreators(count)[0]);
  const PluginFieldCollection collection{int32_t(fields.size()), fields.data()};
  return Plugin(creator->createPlugin("pool", &collection, phase));
}

IPluginV3OneBuild& building(const Plugin& plugin) {
  return *static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& running(const Plugin& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

PluginTensorDesc tensor(std::vector<int64_t> dims, DataType type = DataType::kFLOAT) {
  PluginTensorDesc desc{};
  for (int64_t n : dims) desc.dims.d[desc.dims.nbDims++] = n;
  desc.type = type, desc.format = TensorFormat::kLINEAR;
  return desc;
}

const int32_t kStrides[7] = {4, 8}, kBins = 3, kSamples = 1, kOne = 1, kZero = 0;
const float kFinest = 10;
const std::vector<PluginField> kFields = {{"strides", kStrides, PluginFieldType::kINT32, 2},
                                          {"bins", &kBins, PluginFieldType::kINT32, 1},
                                          {"samples", &kSamples, PluginFieldType::kINT32, 1},
                                          {"orientations", &kOne, PluginFieldType::kINT32, 1},
                                          {"finest", &kFinest, PluginFieldType::kFLOAT32, 1},
                                          {"dynamic", &kZero, PluginFieldType::kINT32, 1}};

void test_bad_fields() {
  CHECK(!create({}));
  CHECK(!create({{"strides", kStrides, PluginFieldType::kINT32, 7}}));
  CHECK(!create({kFields[0], {"bins", &kZero, PluginFieldType::kINT32, 1}}));
  CHECK(!create({kFields[0], {"finest", &kBins, PluginFieldType::kINT32, 1}}));
  CHECK(!create({kFields[0], {"aligned", &kOne, PluginFieldType::kINT32, 1}}));
}

void test_shapes() {
  const Plugin plugin = create(kFields);
  BuilderDouble builder;
  const DimsExprs inputs[] = {builder.dims({2, 30, 5}), builder.dims({2, 8, 6, 16}), builder.dims({2, 4, 3, 16})};
  DimsExprs output{};
  CHECK(building(plugin).getOutputShapes(inputs, 3, nullptr, 0, &output, 1, builder) == 0 && output.nbDims == 4);
  const int64_t wanted[] = {2, 30, 9, 16};
  for (int i = 0; i < output.nbDims; ++i) CHECK(output.d[i]->getConstantValue() == wanted[i]);
  CHECK(building(plugin).getOutputShapes(inputs, 2, nullptr, 0, &output, 1, builder) != 0);

  PluginTensorDesc descs[] = {tensor({2, 30, 5}), tensor({2, 8, 6, 16}), tensor({2, 4, 3, 16})};
  CHECK(running(plugin).onShapeChange(descs, 3, nullptr, 1) == 0);
  descs[2].dims.d[3] = 8;
  CHECK(running(plugin).onShapeChange(descs, 3, nullptr, 1) != 0);
}

void test_formats() {
  const Plugin plugin = create(kFields);
  const auto accepts = [&](std::vector<DataType> types, TensorFormat format = TensorFormat::kLINEAR) {
    DynamicPluginTensorDesc descs[4]{};
    bool all = true;
    for (int i = 0; i < 4; ++i) {
      descs[i].desc.type = types[i], descs[i].desc.format = format;
      all = all && building(plugin).supportsFormatCombination(i, descs, 3, 1);
    }
    return all;
  };
  const DataType f = DataType::kFLOAT, h = DataType::kHALF, q = DataType::kINT8;
  CHECK(accepts({f, f, f, f}) && accepts({f, h, h, h}));
  CHECK(!accepts({h, h, h, h}) && !accepts({f, h, f, h}) && !accepts({f, h, h, f}) && !accepts({f, q, q, q}));
  CHECK(!accepts({f, h, h, h}, TensorFormat::kHWC8));
  DataType output = f;
  const DataType inputs[] = {f, h, h};
  CHECK(building(plugin).getOutputDataTypes(&output, 1, inputs, 3) == 0 && output == h);
}

void test_filter() {
  const int32_t dynamic = 16;
  const Plugin plugin = create({kFields[0], {"dynamic", &dynamic, PluginFieldType::kINT32, 1}});
  PluginTensorDesc descs[] = {tensor({2, 30, 5}), tensor({2, 8, 6, 32}), tensor({2, 4, 3, 32}),
                              tensor({60, 512}),  tensor({60, 512}),     tensor({2 * (512 + 16 + 32)})};
  CHECK(running(plugin).onShapeChange(descs, 6, nullptr, 1) == 0);
  CHECK(running(plugin).onShapeChange(descs, 3, nullptr, 1) != 0);
  descs[4].dims.d[0] = 30;
  CHECK(running(plugin).onShapeChange(descs, 6, nullptr, 1) != 0);

  DynamicPluginTensorDesc formats[7]{};
  for (DataType type : {DataType::kHALF, DataType::kFLOAT}) {
    formats[1].desc = tensor({}, type);
    CHECK(building(plugin).supportsFormatCombination(1, formats, 6, 1) == (type == DataType::kHALF));
  }
}

void test_serialisation() {
  Plugin original = create(kFields);
  const Plugin clone(running(original).attachToContext(nullptr));
  original.reset();  // the clone must own its fields
  const PluginFieldCollection* saved = running(clone).getFieldsToSerialize();
  const Plugin restored = create({saved->fields, saved->fields + saved->nbFields}, TensorRTPhase::kRUNTIME);
  const PluginFieldCollection* again = running(restored).getFieldsToSerialize();
  CHECK(again->nbFields == int32_t(kFields.size()));
  for (int i = 0; i < again->nbFields; ++i) {
    const PluginField &got = again->fields[i], &given = kFields[i];
    CHECK(!std::strcmp(got.name, given.name) && got.type == given.type && got.length == given.length &&
          !std::memcmp(got.data, given.data, 4 * given.length));
  }
}

float* on_device(const std::vector<float>& values) {
  float* address = nullptr;
  if (cudaMalloc(&address, 4 * values.size()) == cudaSuccess)
    cudaMemcpy(address, values.data(), 4 * values.size(), cudaMemcpyHostToDevice);
  return address;
}

// Each level is constant, so a box's result names the level that it pooled from.
void test_enqueue() {
  const Plugin plugin = create(kFields);
  const PluginTensorDesc descs[] = {tensor({1, 2, 5}), tensor({1, 12, 16, 8}), tensor({1, 6, 8, 8})};
  std::vector<float> pooled(2 * 9 * 8);
  const void* inputs[] = {on_device({30, 20, 8, 8, 0.3f, 30, 20, 30, 20, 0.3f}),
                          on_device(std::vector<float>(12 * 16 * 8, 1)), on_device(std::vector<float>(6 * 8 * 8, 2))};
  void* output = on_device(pooled);
  const int32_t status = running(plugin).enqueue(descs, nullptr, inputs, &output, nullptr, nullptr);
  if (!output) {
    std::puts("no GPU: enqueue was only checked to report the failure");
    CHECK(status != 0);
    return;
  }
  CHECK(status == 0 && cudaMemcpy(pooled.data(), output, 4 * pooled.size(), cudaMemcpyDeviceToHost) == cudaSuccess);
  for (size_t i = 0; i < pooled.size(); ++i) CHECK(std::abs(pooled[i] - (i < 72 ? 1 : 2)) < 1e-5f);
}

}  // namespace

int main() {
  if (CHECK(create(kFields) != nullptr))
    for (auto test : {test_bad_fields, test_shapes, test_formats, test_filter, test_serialisation, test_enqueue}) test();
  std::printf("%d checks, %d failures\n", checks, failures);
  return failures != 0;
}
