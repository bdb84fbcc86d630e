// Classifies one flower with the model that is its argument. `onnxbind bind` writes iris.hpp.
#include <iomanip>
#include <iostream>

#include "iris.hpp"

int main(int count, char** arguments) try {
  Ort::Env env;
  iris::Model model(env, count > 1 ? arguments[1] : "iris.onnx");

  std::vector<float> rows = {5.1f, 3.5f, 1.4f, 0.2f};
  iris::Inputs inputs;
  inputs.X = {rows, {1, 4}};
  iris::Outputs outputs = model.run(inputs);

  for (const auto& [label, score] : outputs.output_probability[0]) {
    std::cout << label << " " << std::fixed << std::setprecision(2) << score << "\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
