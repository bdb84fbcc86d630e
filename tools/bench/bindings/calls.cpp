// Times generated bindings beside hand-written calls.
#include <chrono>
#include <iostream>
#include <numeric>

#include "iris.hpp"
#include "minilm.hpp"
#include "tiny.hpp"

volatile float sink;

template <class Call>
double seconds(int calls, Call call) {
  const auto start = std::chrono::steady_clock::now();
  for (int count = 0; count < calls; ++count) sink = call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
}

template <class Generated, class HandWritten>
void compare(const char* name, int rounds, int calls, Generated generated, HandWritten hand_written) {
  double ours = 1e9;
  double theirs = 1e9;
  for (int round = 0; round < rounds; ++round) {
    ours = std::min(ours, seconds(calls, generated));
    theirs = std::min(theirs, seconds(calls, hand_written));
  }
  std::cout << name << " " << ours << " " << theirs << "\n";
}

int main() {
  Ort::Env env;
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  const Ort::RunOptions running(nullptr);
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const auto wrap = [&](auto& data, std::array<std::int64_t, 2> dims) {
    return Ort::Value::CreateTensor(memory, data.data(), data.size(), dims.data(), dims.size());
  };

  const tiny::Model relu(env, "tiny.onnx", options);
  std::vector<float> data = {1, -2, 3, -4, 5, -6};
  compare(
      "tiny", 200, 1000, [&] { return relu.run({.x = {data, {2, 3}}}).y.data[0]; },
      [&] {
        const char* names[] = {"x", "y"};
        const Ort::Value input = wrap(data, {2, 3});
        Ort::Value output(nullptr);
        relu.session().Run(running, names, &input, 1, names + 1, &output, 1);
        return output.GetTensorData<float>()[0];
      });

  const minilm::Model encoder(env, "minilm.onnx", options);
  std::vector<std::int64_t> ids(16), ones(16, 1), zeros(16);
  std::iota(ids.begin(), ids.end(), 1000);
  compare(
      "minilm", 100, 2,
      [&] { return encoder.run({{ids, {1, 16}}, {ones, {1, 16}}, {zeros, {1, 16}}}).last_hidden_state.data[0]; },
      [&] {
        const char* names[] = {"input_ids", "attention_mask", "token_type_ids", "last_hidden_state"};
        const Ort::Value inputs[] = {wrap(ids, {1, 16}), wrap(ones, {1, 16}), wrap(zeros, {1, 16})};
        Ort::Value output(nullptr);
        encoder.session().Run(running, names, inputs, 3, names + 3, &output, 1);
        return output.GetTensorData<float>()[0];
      });

  const iris::Model classifier(env, "iris.onnx", options);
  std::vector<float> row = {5.1f, 3.5f, 1.4f, 0.2f};
  compare(
      "iris", 200, 1000, [&] { return classifier.run({.X = {row, {1, 4}}}).output_probability[0].at("setosa"); },
      [&] {
        const char* names[] = {"X", "output_label", "output_probability"};
        const Ort::Value input = wrap(row, {1, 4});
        Ort::Value outputs[] = {Ort::Value(nullptr), Ort::Value(nullptr)};
        classifier.session().Run(running, names, &input, 1, names + 1, outputs, 2);
        Ort::AllocatorWithDefaultOptions allocator;
        return outputs[1].GetValue(0, allocator).GetValue(1, allocator).GetTensorData<float>()[0];
      });
}
