// Runs the jobs of programs.py through their bindings. A line in is a job, and a line out has its answers.
//
// Outputs are written after the inputs and the model are gone, so the sanitiser sees any that depends on them.

#pragma once

#include <onnxruntime_cxx_api.h>

#include <cstring>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <tuple>

namespace driver {

using Kept = std::vector<std::shared_ptr<void>>;
using Answer = std::function<void()>;
using Job = void (*)(const Ort::Env&, const std::string&, std::vector<Answer>&);

inline std::string word() {
  std::string found;
  std::cin >> found;
  return found;
}

inline std::size_t count() { return std::stoul(word()); }

inline std::string bytes() {
  const std::string hex = word();
  std::string all;
  for (std::size_t at = 1; at < hex.size(); at += 2) all += char(std::stoi(hex.substr(at, 2), nullptr, 16));
  return all;
}

inline void write_bytes(const void* data, std::size_t size) {
  const char* digits = "0123456789abcdef";
  std::cout << " x";
  for (const int byte : std::span(static_cast<const unsigned char*>(data), size)) {
    std::cout << digits[byte / 16] << digits[byte % 16];
  }
}

template <class T>
std::span<T> items(Kept& kept) {
  constexpr bool is_text = std::is_same_v<T, std::string>;
  const std::string data = is_text ? "" : bytes();
  const std::size_t size = is_text ? count() : data.size() / sizeof(T);
  const std::shared_ptr<T[]> all(new T[size]);
  kept.push_back(all);
  if constexpr (is_text) {
    for (std::size_t at = 0; at < size; ++at) all[at] = bytes();
  } else {
    std::memcpy(static_cast<void*>(all.get()), data.data(), data.size());
  }
  return {all.get(), size};
}

template <class T>
std::vector<T> vector(Kept& kept) {
  const std::span<T> all = items<T>(kept);
  return {all.begin(), all.end()};
}

template <class Items>
void write_items(const Items& all) {
  if constexpr (std::is_same_v<typename Items::value_type, std::string>) {
    std::cout << " " << all.size();
    for (const std::string& item : all) write_bytes(item.data(), item.size());
  } else {
    write_bytes(all.data(), all.size() * sizeof(all[0]));
  }
}

template <class Value>
void read(Value& value, Kept& kept) {
  if constexpr (requires { value.has_value(); }) {
    if (count()) read(value.emplace(), kept);
  } else if constexpr (requires { typename Value::mapped_type; }) {
    const auto keys = items<typename Value::key_type>(kept);
    const auto values = items<typename Value::mapped_type>(kept);
    for (std::size_t at = 0; at < keys.size(); ++at) value[keys[at]] = values[at];
  } else if constexpr (requires { value.indices; }) {
    value.values = vector<typename decltype(value.values)::value_type>(kept);
    value.indices = vector<std::int64_t>(kept);
    value.dims = vector<std::int64_t>(kept);
  } else if constexpr (requires { value.dims; }) {
    const auto dims = vector<std::int64_t>(kept);
    value = {items<typename decltype(value.data)::value_type>(kept), dims};
  } else {
    value.resize(count());
    for (auto& item : value) read(item, kept);
  }
}

template <class Value>
void write(const Value& value) {
  if constexpr (requires { value.has_value(); }) {
    std::cout << " " << value.has_value();
    if (value) write(*value);
  } else if constexpr (requires { typename Value::mapped_type; }) {
    std::vector<typename Value::key_type> keys;
    std::vector<typename Value::mapped_type> values;
    for (const auto& [key, item] : value) {
      keys.push_back(key);
      values.push_back(item);
    }
    write_items(keys);
    write_items(values);
  } else if constexpr (requires { value.indices; }) {
    write_items(value.values);
    write_items(value.indices);
    write_items(value.dims);
  } else if constexpr (requires { value.dims; }) {
    write_items(value.dims);
    write_items(value.data);
  } else {
    std::cout << " " << value.size();
    for (const auto& item : value) write(item);
  }
}

template <class Struct>
Struct read_struct([[maybe_unused]] Kept& kept) {
  Struct all;
  std::apply([&](auto&... member) { ((count() ? read(member, kept) : void()), ...); }, members(all));
  return all;
}

inline Answer failure(const char* stage, std::string message) {
  return [=] {
    std::cout << stage;
    write_bytes(message.data(), message.size());
  };
}

template <class Inputs, class Outputs, class Target>
Answer run(Target& target) {
  Kept kept;
  const Inputs inputs = read_struct<Inputs>(kept);
  try {
    return [outputs = Outputs(target.run(inputs))]() mutable {
      std::cout << "outputs";
      std::apply([](auto&... member) { (write(member), ...); }, members(outputs));
    };
  } catch (const std::exception& error) {
    return failure("run", error.what());
  }
}

inline Ort::SessionOptions options() {
  Ort::SessionOptions all;
  all.SetIntraOpNumThreads(1).SetLogSeverityLevel(4).DisableCpuMemArena();  // An arena would hide a free.
  return all;
}

template <class Model, class Inputs, class Outputs>
void calls(const Ort::Env& env, const std::string& path, std::vector<Answer>& answers) {
  const Model model(env, path, options());
  for (std::size_t left = count(); left > 0 && word() == "run"; --left) {
    answers.push_back(run<Inputs, Outputs>(model));
  }
}

template <class Model, class Inputs, class Outputs, class State>
void steps(const Ort::Env& env, const std::string& path, std::vector<Answer>& answers) {
  auto stream = Model(env, path, options()).stream();
  for (std::size_t left = count(); left > 0; --left) {
    Kept kept;
    const std::string step = word();
    if (step == "reset") stream.reset();
    if (step == "state") stream.state = read_struct<State>(kept);
    answers.push_back(step == "run" ? run<Inputs, Outputs>(stream) : Answer([] { std::cout << "none"; }));
  }
}

inline std::map<std::size_t, Job>& jobs() {
  static std::map<std::size_t, Job> all;
  return all;
}

inline bool add(std::size_t number, Job job) { return jobs().emplace(number, job).second; }

inline void serve() {
  const Ort::Env env(ORT_LOGGING_LEVEL_FATAL);
  for (std::size_t number; std::cin >> number;) {
    std::vector<Answer> answers;
    try {
      jobs().at(number)(env, bytes(), answers);
    } catch (const std::exception& error) {
      answers.push_back(failure("load", error.what()));
      std::string rest;
      std::getline(std::cin, rest);
    }
    for (const Answer& answer : answers) {
      answer();
      std::cout << ";";
    }
    std::cout << std::endl;
  }
}

}  // namespace driver
