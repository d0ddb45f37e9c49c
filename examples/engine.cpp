// Runs the engine of a package on its test input, and checks the result. See docs/embedding.md.
//
//   g++ -std=c++17 engine.cpp -I/usr/local/cuda/include -L/usr/local/cuda/lib64 -lnvinfer -lcudart -o engine
//   ./engine PACKAGE
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
};

void require(bool condition, const std::string& message) {
  if (!condition) throw std::runtime_error(message);
}

void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

template <typename T>
std::vector<T> read_file(const std::filesystem::path& path) {
  std::vector<T> values(std::filesystem::file_size(path) / sizeof(T));
  std::ifstream file(path, std::ios::binary);
  require(file.read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T)).good(), "cannot read " + path.string());
  return values;
}

size_t volume(const nvinfer1::Dims& dims) {
  size_t count = 1;
  for (int axis = 0; axis < dims.nbDims; ++axis) count *= dims.d[axis];
  return count;
}

// Returns whether two rows describe the same object, within limits that leave room for INT8.
// A row is (cx, cy, w, h, score, class, angle), or (x1, y1, x2, y2, score, class).
bool rows_match(const float* a, const float* b, int fields) {
  const float length = fields == 7 ? a[2] : std::max(a[2] - a[0], a[3] - a[1]);
  for (int field = 0; field < 4; ++field)
    if (!(std::abs(a[field] - b[field]) <= 2 + 0.1f * length)) return false;
  // A nearly square box may swap its sides, so its angle says little.
  const bool angle_differs = fields == 7 && a[2] > 1.5f * a[3] && std::abs(std::sin(a[6] - b[6])) > 0.2f;
  return !angle_differs && a[5] == b[5] && std::abs(a[4] - b[4]) <= 0.15f;
}

// Returns whether at least 80% of the detections in both outputs have a match in the other output.
// Some may have none, since a detection near the score threshold can fall on either side of it.
bool agree(const std::vector<float>& actual, const std::vector<float>& expected, size_t rows, int fields) {
  int detections = 0, matched = 0;
  const auto count = [&](const std::vector<float>& output, const std::vector<float>& other) {
    for (size_t row = 0; row < output.size() / fields; ++row) {
      if (output[row * fields + 4] == 0) continue;  // padding
      bool has_match = false;
      const size_t first = row - row % rows;  // the first row of this image
      for (size_t next = first; next < first + rows && !has_match; ++next)
        has_match = rows_match(&output[row * fields], &other[next * fields], fields);
      detections += 1;
      matched += has_match;
    }
  };
  count(actual, expected);
  count(expected, actual);
  require(detections > 0, "nothing is detected in the test input; package again with --image");
  std::printf("%d of both outputs' %d detections match\n", matched, detections);
  return matched >= 0.8 * detections;
}

int main(int argc, char** argv) try {
  require(argc == 2, "usage: engine PACKAGE");
  const std::filesystem::path folder = std::filesystem::absolute(argv[1]), plugin = folder / "libdiffdet_plugins.so";
  const auto plan = read_file<char>(folder / "model.engine");
  const auto images = read_file<float>(folder / "test_input.bin");
  const auto expected = read_file<float>(folder / "expected_output.bin");

  Logger logger;
  const std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
  require(runtime != nullptr, "TensorRT cannot start");
  if (std::filesystem::exists(plugin))
    require(runtime->getPluginRegistry().loadLibrary(plugin.c_str()), "cannot load " + plugin.string());
  const std::unique_ptr<nvinfer1::ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
  require(engine != nullptr, "cannot load model.engine; build it with this TensorRT, on this GPU");
  const std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
  require(context != nullptr, "cannot make an execution context");
  const nvinfer1::Dims shape = engine->getTensorShape("output0");  // (batch, rows, fields)
  require(volume(engine->getTensorShape("images")) == images.size() && volume(shape) == expected.size(),
          "model.engine was built from another package");

  std::vector<float> actual(expected.size());
  const size_t input_bytes = images.size() * sizeof(float), output_bytes = actual.size() * sizeof(float);
  void *input, *output;
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  check(cudaMalloc(&input, input_bytes));
  check(cudaMalloc(&output, output_bytes));
  require(context->setTensorAddress("images", input) && context->setTensorAddress("output0", output), "cannot bind");

  // These four lines are all that each frame needs.
  check(cudaMemcpyAsync(input, images.data(), input_bytes, cudaMemcpyHostToDevice, stream));
  require(context->enqueueV3(stream), "the engine failed");
  check(cudaMemcpyAsync(actual.data(), output, output_bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));

  check(cudaFree(input));
  check(cudaFree(output));
  check(cudaStreamDestroy(stream));
  return agree(actual, expected, shape.d[1], shape.d[2]) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
