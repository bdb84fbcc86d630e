// The pieces that C++ bindings are made of. `bindings/_helpers.py` reads the marks.

//: model
using Problems = std::vector<std::string>;
using Dims = std::vector<std::int64_t>;
enum class Side { kInput, kDefaulted, kOutput };

template <class T>
constexpr ONNXTensorElementDataType kElement = Ort::TypeToTensorType<T>::type;
template <class T>
constexpr std::size_t kElementsInOne = 1;

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

inline std::string joined(const Dims& dims, const char* comma) {
  std::string all;
  for (const std::int64_t size : dims) all += text(all.empty() ? "" : comma, size);
  return all;
}

inline void refuse(const Problems& problems) {
  if (problems.empty()) return;
  if (problems.size() == 1) throw std::invalid_argument(problems[0]);
  std::string all = text(problems.size(), " problems:");
  for (const std::string& problem : problems) all += "\n  " + problem;
  throw std::invalid_argument(all);
}

/** Why `dims` do not fit the declared shape; empty if they do. */
inline std::string shape_note(const Dims& dims, const Field& field) {
  if (!field.has_rank()) return "";
  if (dims.size() != field.shape.size()) {
    return text("the rank must be ", field.shape.size(), ", not ", dims.size());
  }
  std::string note;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    const std::int64_t size = field.shape.begin()[axis];
    if (size < 0 || size == dims[axis]) continue;
    note += text(note.empty() ? "" : ", ", "axis ", axis, " must have size ", size);
  }
  return note;
}

/** The number of elements, or -1 once it has reported that `dims` do not fit. */
inline std::int64_t checked_count(Problems& problems, std::string_view path, const Dims& dims,
                                  const Field& field) {
  double count = 1;  // An integer could overflow.
  for (const std::int64_t size : dims) {
    count = std::min(count * static_cast<double>(size), 9e18);
    if (size >= 0) continue;
    problems.push_back(text(path, ": expected a shape that is a list of sizes, each 0 or more, ",
                            "got [", joined(dims, ", "), "]"));
    return -1;
  }
  const std::string note = shape_note(dims, field);
  if (note.empty()) return static_cast<std::int64_t>(count);
  const std::string_view element = field.type.substr(0, field.type.find('['));
  const std::string shape = dims.empty() ? "" : text("[", joined(dims, ","), "]");
  problems.push_back(text(path, ": expected ", field.type, ", got ", element, shape, "; ", note));
  return -1;
}

template <class T, class... Rules>
void check(Problems& problems, std::string_view path, const Tensor<T>& tensor, const Field& field,
           const Rules&... rules) {
  if (tensor.data.empty() && tensor.dims.empty()) {
    problems.push_back(
        text(path, ": expected ", field.type, ", got nothing; this input is missing"));
    return;
  }
  const std::int64_t count = checked_count(problems, path, tensor.dims, field);
  if (count < 0) return;
  const auto items = (static_cast<std::size_t>(count) + kElementsInOne<T> - 1) / kElementsInOne<T>;
  if (tensor.data.size() != items) {
    problems.push_back(text(path, ": expected the ", items, " items of shape [",
                            joined(tensor.dims, ", "), "], got data of shape [", tensor.data.size(),
                            "]"));
    return;
  }
  (rules(problems, path, tensor), ...);
}

template <class T>
const char* shaped_change(const Ort::TypeInfo& info, const Field& field, Side side) {
  const auto tensor = info.GetTensorTypeAndShapeInfo();
  if (tensor.GetElementType() != kElement<T>) return "has another element type";
  const Dims dims = tensor.GetShape();
  // An unknown rank is given as no sizes.
  if (dims.empty() || (side == Side::kOutput && !field.has_rank())) return nullptr;
  if (dims.size() != field.shape.size()) return "has another rank";
  const auto fits = [side](std::int64_t found, std::int64_t bound) {
    return found < 0 || found == bound || (side == Side::kOutput && bound < 0);
  };
  return std::ranges::equal(dims, field.shape, fits) ? nullptr : "has another size";
}

/** How the file's type breaks the bound one, which is that of the last argument; or null. */
template <class T>
const char* change(const Ort::TypeInfo& info, const Field& field, Side side, const Tensor<T>&) {
  if (info.GetONNXType() != ONNX_TYPE_TENSOR) return "is of another kind";
  return shaped_change<T>(info, field, side);
}

template <class T>
Ort::Value to_ort(const Tensor<T>& tensor) {
  static const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(memory, const_cast<T*>(tensor.data.data()),
                                  tensor.data.size_bytes(), tensor.dims.data(), tensor.dims.size(),
                                  kElement<T>);
}

template <class T>
void from_ort(Ort::Value value, Tensor<T>& tensor) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  const std::size_t items = (info.GetElementCount() + kElementsInOne<T> - 1) / kElementsInOne<T>;
  tensor.dims = info.GetShape();
  tensor.data = {static_cast<const T*>(value.GetTensorRawData()), items};
  tensor.owner = std::make_shared<Ort::Value>(std::move(value));
}

//: string
template <>
inline constexpr auto kElement<std::string> = ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING;

//: string_input < string
inline Ort::Value to_ort(const Tensor<std::string>& tensor) {
  Ort::Value value =
      Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), tensor.dims.data(),
                               tensor.dims.size(), kElement<std::string>);
  std::size_t index = 0;
  for (const std::string& item : tensor.data) {  // FillStringTensor would stop at a NUL.
    item.copy(value.GetResizedStringTensorElementBuffer(index++, item.size()), item.size());
  }
  return value;
}

//: string_output < string
inline void from_ort(Ort::Value value, Tensor<std::string>& tensor) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  const auto items = std::make_shared<std::vector<std::string>>(info.GetElementCount());
  for (std::size_t index = 0; index < items->size(); ++index) {
    (*items)[index] = value.GetStringTensorElement(index);
  }
  tensor.dims = info.GetShape();
  tensor.data = *items;
  tensor.owner = items;
}

//: Float8E8M0
template <>
inline constexpr auto kElement<Float8E8M0> = static_cast<ONNXTensorElementDataType>(26);

//: Float4E2M1x2
template <>
inline constexpr auto kElement<Float4E2M1x2> = static_cast<ONNXTensorElementDataType>(23);
template <>
inline constexpr std::size_t kElementsInOne<Float4E2M1x2> = 2;

//: UInt4x2
template <>
inline constexpr auto kElement<UInt4x2> = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4;
template <>
inline constexpr std::size_t kElementsInOne<UInt4x2> = 2;

//: Int4x2
template <>
inline constexpr auto kElement<Int4x2> = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4;
template <>
inline constexpr std::size_t kElementsInOne<Int4x2> = 2;

//: UInt2x4
template <>
inline constexpr auto kElement<UInt2x4> = static_cast<ONNXTensorElementDataType>(24);
template <>
inline constexpr std::size_t kElementsInOne<UInt2x4> = 4;

//: Int2x4
template <>
inline constexpr auto kElement<Int2x4> = static_cast<ONNXTensorElementDataType>(25);
template <>
inline constexpr std::size_t kElementsInOne<Int2x4> = 4;

//: sparse
template <class T>
const char* change(const Ort::TypeInfo& info, const Field& field, Side side,
                   const SparseTensor<T>&) {
  if (info.GetONNXType() != ONNX_TYPE_SPARSETENSOR) return "is of another kind";
  return shaped_change<T>(info, field, side);
}

//: sparse_input < sparse
template <class T>
void check(Problems& problems, std::string_view path, const SparseTensor<T>& tensor,
           const Field& field) {
  const std::int64_t count = checked_count(problems, path, tensor.dims, field);
  const Dims& indices = tensor.indices;
  const bool ascends = std::ranges::adjacent_find(indices, std::greater_equal()) == indices.end();
  const bool is_inside = indices.empty() || (indices.front() >= 0 && indices.back() < count);
  if (count < 0 || (indices.size() == tensor.values.size() && ascends && is_inside)) return;
  problems.push_back(text(path, ": expected a rising index below ", count, " for each of its ",
                          tensor.values.size(), " values, got other indices"));
}

template <class T>
Ort::Value to_ort(const SparseTensor<T>& tensor) {
  Dims indices;
  for (const std::int64_t index : tensor.indices) {
    if (tensor.dims.size() == 2) indices.push_back(index / tensor.dims[1]);  // A matrix needs both.
    indices.push_back(tensor.dims.size() == 2 ? index % tensor.dims[1] : index);
  }
  Ort::AllocatorWithDefaultOptions allocator;
  const auto count = static_cast<std::int64_t>(tensor.values.size());
  auto value = Ort::Value::CreateSparseTensor(allocator, {tensor.dims.data(), tensor.dims.size()},
                                              kElement<T>);
  value.FillSparseTensorCoo(allocator.GetInfo(), {&count, 1, {tensor.values.data()}},
                            indices.data(), indices.size());
  return value;
}

//: sparse_output < sparse
template <class T>
void from_ort(Ort::Value value, SparseTensor<T>& tensor) {
  tensor.dims = value.GetTensorTypeAndShapeInfo().GetShape();
  const std::size_t count = value.GetSparseTensorValuesTypeAndShapeInfo().GetElementCount();
  if (count == 0) return;
  const T* values = value.GetSparseTensorValues<T>();
  tensor.values.assign(values, values + count);
  std::size_t length = 0;
  const auto* indices =
      value.GetSparseTensorIndicesData<std::int64_t>(ORT_SPARSE_COO_INDICES, length);
  for (std::size_t at = 0; at < count; ++at) {
    tensor.indices.push_back(
        length == count ? indices[at] : indices[2 * at] * tensor.dims[1] + indices[2 * at + 1]);
  }
}

//: shown
template <std::integral T>
std::string shown(T item) {
  return text(+item);
}

//: shown_float
/** The shortest text that gives a number back, as numpy writes it. */
template <std::floating_point T>
std::string shown(T item) {
  if (std::isnan(item)) return "nan";
  const double size = std::abs(item);
  const bool is_plain = size == 0 || (size >= 1e-4 && size < (sizeof(T) == 4 ? 1e6 : 1e16));
  const auto format = is_plain ? std::chars_format::fixed : std::chars_format::scientific;
  char digits[32];
  const std::string all(digits, std::to_chars(digits, std::end(digits), item, format).ptr);
  return is_plain && all.find('.') == all.npos ? all + ".0" : all;
}

//: shown_string
inline std::string shown(std::string_view item) {
  const char quote = item.find('\'') == item.npos ? '\'' : '"';
  std::string all(1, quote);
  for (const char letter : item) {
    const int byte = letter & 0xff;
    if (all.size() >= 50 && (byte & 0xc0) != 0x80) return all + "...";
    if (byte == quote || byte == '\\') all += '\\';
    if (byte < 32 || byte == 127)
      all += text("\\x", std::hex, byte / 16, byte % 16);
    else
      all += letter;
  }
  return all + quote;
}

//: plain
template <class T>
const T& plain(const T& item) {
  return item;
}

//: plain_float16 < plain
inline double plain(const Ort::Float16_t& item) { return item.ToFloat(); }

//: plain_bfloat16 < plain
inline double plain(const Ort::BFloat16_t& item) { return item.ToFloat(); }

//: check_each < plain
/** Reports the first element that is not allowed, and gives it. */
template <class T, class Allows>
const T* check_each(Problems& problems, std::string_view path, const Tensor<T>& tensor,
                    std::string_view expected, Allows allows) {
  std::size_t first = 0;
  std::size_t count = 0;
  for (std::size_t index = 0; index < tensor.data.size(); ++index) {
    if (!allows(plain(tensor.data[index]), index) && count++ == 0) first = index;
  }
  if (count == 0) return nullptr;
  Dims place = tensor.dims;
  auto rest = static_cast<std::int64_t>(first);
  for (std::size_t axis = place.size(); axis-- > 0; rest /= tensor.dims[axis]) {
    place[axis] = rest % tensor.dims[axis];
  }
  const std::string where = place.empty() ? "" : text("[", joined(place, ", "), "]");
  const std::string more = count > 1 ? text(" (and ", count - 1, " more)") : "";
  problems.push_back(
      text(path, where, ": expected ", expected, ", got ", shown(plain(tensor.data[first])), more));
  return &tensor.data[first];
}

//: Sized
struct Sized {
  std::string_view expected;
  std::size_t axis;
  std::int64_t low, high, step;

  template <class T>
  void operator()(Problems& problems, std::string_view path, const Tensor<T>& tensor) const {
    if (axis >= tensor.dims.size()) return;
    const std::int64_t size = tensor.dims[axis];
    if (low <= size && size <= high && size % step == 0) return;
    const std::string start = text("expected ", expected, ", got ");
    for (const std::string& problem : problems) {
      if (problem.find(start) != problem.npos) return;
    }
    problems.push_back(text(path, ": ", start, size, " on axis ", axis));
  }
};

//: Within < check_each
template <class Number>
struct Within {
  std::string_view expected;
  Number low, high;

  template <class T>
  void operator()(Problems& problems, std::string_view path, const Tensor<T>& tensor) const {
    const auto allows = [this](Number item, std::size_t) { return low <= item && item <= high; };
    check_each(problems, path, tensor, expected, allows);
  }
};

//: OneOf < check_each
template <class Item>
struct OneOf {
  std::string_view expected;
  std::set<Item> known;

  template <class T>
  void operator()(Problems& problems, std::string_view path, const Tensor<T>& tensor) const {
    // NaN is not equal to itself, and is found in any set.
    const auto allows = [this](const Item& item, std::size_t) {
      const auto found = known.find(item);
      return found != known.end() && *found == item;
    };
    check_each(problems, path, tensor, expected, allows);
  }
};

//: OneOfTexts < check_each
struct OneOfTexts {
  std::string_view expected;
  std::set<std::string_view> known;

  static std::string spelling(std::string_view category) {
    std::string item(category);
    item.erase(0, item.find_first_not_of(' '));
    item.erase(item.find_last_not_of(' ') + 1);
    for (char& letter : item) letter = std::tolower(letter, std::locale::classic());
    return item;
  }

  void operator()(Problems& problems, std::string_view path,
                  const Tensor<std::string>& tensor) const {
    const auto allows = [this](const std::string& item, std::size_t) {
      return known.contains(item);
    };
    const std::string* refused = check_each(problems, path, tensor, expected, allows);
    if (!refused) return;
    const auto meant = std::ranges::find(known, spelling(*refused), spelling);
    if (meant != known.end()) problems.back() += text("; did you mean ", shown(*meant), "?");
  }
};

//: InColumn < check_each
/** An encoder rounds a column of floats, and NaN may be imputed. */
template <class Item>
struct InColumn {
  std::string_view expected;
  std::size_t column;
  std::set<Item> known;

  template <class T>
  void operator()(Problems& problems, std::string_view path, const Tensor<T>& tensor) const {
    if (tensor.dims.empty()) return;
    const auto width = static_cast<std::size_t>(tensor.dims.back());
    check_each(problems, path, tensor, expected, [&](const Item& item, std::size_t index) {
      if (index % width != column) return true;
      if constexpr (std::floating_point<Item>) {
        return std::isnan(item) || known.contains(std::floor(item)) ||
               known.contains(std::ceil(item));
      } else {
        return known.contains(item);
      }
    });
  }
};

//: map
template <class Key, class Value>
const char* change(const Ort::TypeInfo& info, const Field& field, Side,
                   const std::map<Key, Value>&) {
  if (info.GetONNXType() != ONNX_TYPE_MAP) return "is of another kind";
  const auto map = info.GetMapTypeInfo();
  if (map.GetMapKeyType() != kElement<Key>) return "has another key type";
  return change(map.GetMapValueType(), field, Side::kOutput, Tensor<Value>());
}

//: map_input < map
template <class Key, class Value>
void check(Problems&, std::string_view, const std::map<Key, Value>&, const Field&) {}

template <class Key, class Value>
Ort::Value to_ort(const std::map<Key, Value>& map) {
  const Dims dims = {static_cast<std::int64_t>(map.size())};
  std::vector<Key> keys;
  std::vector<Value> values;
  for (const auto& [key, value] : map) {
    keys.push_back(key);
    values.push_back(value);
  }
  return Ort::Value::CreateMap(to_ort(Tensor<Key>(keys, dims)),
                               to_ort(Tensor<Value>(values, dims)));
}

//: map_rules < map_input
template <class Key, class Value, class Rule, class... Rules>
void check(Problems& problems, std::string_view path, const std::map<Key, Value>& map,
           const Field& field, const Rule& rule, const Rules&... rules) {
  for (const auto& [key, value] : map) {
    const Tensor<Value> scalar(std::span(&value, 1), {});
    check(problems, text(path, "[", shown(key), "]"), scalar, field, rule, rules...);
  }
}

//: map_output < map
template <class Key, class Value>
void from_ort(Ort::Value value, std::map<Key, Value>& map) {
  Ort::AllocatorWithDefaultOptions allocator;
  Tensor<Key> keys;
  Tensor<Value> values;
  from_ort(value.GetValue(0, allocator), keys);
  from_ort(value.GetValue(1, allocator), values);
  for (std::size_t at = 0; at < keys.data.size(); ++at) {
    map.emplace_hint(map.end(), keys.data[at], values.data[at]);
  }
}

//: sequence
template <class Item>
const char* change(const Ort::TypeInfo& info, const Field& field, Side, const std::vector<Item>&) {
  if (info.GetONNXType() != ONNX_TYPE_SEQUENCE) return "is of another kind";
  return change(info.GetSequenceTypeInfo().GetSequenceElementType(), field, Side::kOutput, Item());
}

//: sequence_input < sequence
template <class Item, class... Rules>
void check(Problems& problems, std::string_view path, const std::vector<Item>& items,
           const Field& field, const Rules&... rules) {
  for (std::size_t index = 0; index < items.size(); ++index) {
    check(problems, std::string(path) + "[" + std::to_string(index) + "]", items[index], field,
          rules...);
  }
}

/** The API makes a sequence only from its first item, so a model returns the empty one. */
inline Ort::Value empty_sequence(std::string_view model) {
  const Ort::Env env;  // A process has one, which this shares.
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1).DisableCpuMemArena();
  Ort::Session session(env, model.data(), model.size(), options);
  const auto name = session.GetOutputNameAllocated(0, Ort::AllocatorWithDefaultOptions());
  const char* names[] = {name.get()};
  return std::move(session.Run(Ort::RunOptions(nullptr), nullptr, nullptr, 0, names, 1)[0]);
}

template <class Item>
Ort::Value to_ort(const std::vector<Item>& items) {
  if (items.empty()) return empty_sequence(kEmptySequence<Item>);
  std::vector<Ort::Value> values;
  for (const Item& item : items) values.push_back(to_ort(item));
  return Ort::Value::CreateSequence(values);
}

//: sequence_output < sequence
template <class Item>
void from_ort(Ort::Value value, std::vector<Item>& items) {
  Ort::AllocatorWithDefaultOptions allocator;
  items.resize(value.GetCount());
  int index = 0;
  for (Item& item : items) from_ort(value.GetValue(index++, allocator), item);
}

//: optional
template <class Value>
const char* change(const Ort::TypeInfo& info, const Field& field, Side side,
                   const std::optional<Value>&) {
  if (info.GetONNXType() == ONNX_TYPE_OPTIONAL) {
    return change(info.GetOptionalTypeInfo().GetOptionalElementType(), field, side, Value());
  }
  return side == Side::kInput ? "must now be fed" : change(info, field, side, Value());
}

//: optional_input < optional
template <class Value, class... Rules>
void check(Problems& problems, std::string_view path, const std::optional<Value>& value,
           const Field& field, const Rules&... rules) {
  if (value) check(problems, path, *value, field, rules...);
}

template <class Value>
Ort::Value to_ort(const std::optional<Value>& value) {
  return value ? to_ort(*value) : Ort::Value(nullptr);
}

//: optional_output < optional
template <class Value>
void from_ort(Ort::Value value, std::optional<Value>& result) {
  if (value && value.HasValue()) from_ort(std::move(value), result.emplace());
}

//: own
/** An output that is also an input views the caller's data, which it may outlive. */
template <class T>
void own(Tensor<T>& tensor) {
  tensor = {std::vector<T>(tensor.data.begin(), tensor.data.end()), tensor.dims};
}

//: calls
template <class Values>
void require_fit(const Values& inputs) {
  Problems problems;
  each_field(inputs, [&](const Field& field, const auto& value, const auto&... rules) {
    check(problems, field.name, value, field, rules...);
  });
  refuse(problems);
}

inline std::string breaking(std::string_view path, std::string_view change) {
  return text(path, ": expected the signature that was bound, got a breaking change; ", change);
}

/** How a file's inputs and outputs break those that were bound. */
inline Problems changes(const Ort::Session& session) {
  Problems problems;
  const auto report = [&](const char* side, std::string_view name, const char* change) {
    if (change) problems.push_back(breaking(name, text(side, " '", name, "' ", change)));
  };
  const auto place = [](const std::vector<std::string>& names, const Field& field) {
    return static_cast<std::size_t>(std::ranges::find(names, field.name) - names.begin());
  };
  // The API's own lists of names leak.
  const auto listed = [&](std::size_t count, auto name_at) {
    Ort::AllocatorWithDefaultOptions allocator;
    std::vector<std::string> names;
    while (names.size() < count) names.push_back((session.*name_at)(names.size(), allocator).get());
    return names;
  };
  const auto required = listed(session.GetInputCount(), &Ort::Session::GetInputNameAllocated);
  const auto returned = listed(session.GetOutputCount(), &Ort::Session::GetOutputNameAllocated);
  const auto defaulted = listed(session.GetOverridableInitializerCount(),
                                &Ort::Session::GetOverridableInitializerNameAllocated);
  std::vector<bool> is_bound(required.size());
  const Inputs inputs;
  each_field(inputs, [&](const Field& field, const auto& value, const auto&...) {
    const char* found = "was removed";
    if (const std::size_t at = place(required, field); at < required.size()) {
      is_bound[at] = true;
      found = change(session.GetInputTypeInfo(at), field, Side::kInput, value);
    } else if (const std::size_t other = place(defaulted, field); other < defaulted.size()) {
      found =
          change(session.GetOverridableInitializerTypeInfo(other), field, Side::kDefaulted, value);
    }
    report("input", field.name, found);
  });
  for (std::size_t at = 0; at < required.size(); ++at) {
    if (is_bound[at] || session.GetInputTypeInfo(at).GetONNXType() == ONNX_TYPE_OPTIONAL) continue;
    report("input", required[at], "was added, and must be fed");
  }
  Outputs outputs;
  each_field(outputs, [&](const Field& field, const auto& value) {
    const std::size_t at = place(returned, field);
    if (at == returned.size()) return report("output", field.name, "was removed");
    report("output", field.name,
           change(session.GetOutputTypeInfo(at), field, Side::kOutput, value));
  });
  return problems;
}

inline Outputs call(Ort::Session& session, const Inputs& inputs, const Ort::RunOptions& options) {
  require_fit(inputs);
  std::vector<const char*> names;
  std::vector<Ort::Value> feeds;
  each_field(inputs, [&](const Field& field, const auto& value, const auto&...) {
    Ort::Value feed = to_ort(value);
    if (!feed) return;
    names.push_back(field.name);
    feeds.push_back(std::move(feed));
  });
  Outputs outputs;
  std::vector<const char*> wanted;
  each_field(outputs, [&](const Field& field, const auto&) { wanted.push_back(field.name); });
  auto results =
      session.Run(options, names.data(), feeds.data(), feeds.size(), wanted.data(), wanted.size());
  auto result = results.begin();
  each_field(outputs, [&](const Field&, auto& value) { from_ort(std::move(*result++), value); });
  return outputs;
}

//: check_metadata < calls
/** `digest` is the FNV-1a hash of the constraints that the bound model stated. */
inline void check_metadata(Problems& problems, const Ort::Session& session, std::uint32_t digest) {
  const char* key = "onnxbind.constraints";
  Ort::AllocatorWithDefaultOptions allocator;
  const auto stated = session.GetModelMetadata().LookupCustomMetadataMapAllocated(key, allocator);
  std::uint32_t hash = 0x811c9dc5;
  for (const char byte : std::string_view(stated ? stated.get() : "")) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x1000193;
  }
  if (hash == digest) return;
  problems.push_back(breaking(key, "the file states other labels, columns or constraints"));
}

//: held
/** A state's size on `axis` must be the one that a step has `given` for `name`. */
struct Tie {
  std::size_t axis;
  std::int64_t given;
  std::string_view name;
  bool is_named;
};

/** A state starts as zeros of the shape `first`, unless there is a cause why that is `untold`. */
struct Layout {
  Dims first;
  std::vector<Tie> ties;
  std::string_view untold;
};

template <class T>
std::int64_t size_of(const Tensor<T>& tensor, std::size_t axis) {
  return axis < tensor.dims.size() ? tensor.dims[axis] : 1;
}

template <class T>
bool is_set(const Tensor<T>& tensor) {
  return !tensor.data.empty() || !tensor.dims.empty();
}

/** The value of a state for a step: what is held, or else its first. */
template <class T>
Tensor<T> held(std::string_view name, const Tensor<T>& state, const Layout& layout) {
  Tensor<T> value = state;
  if (!is_set(state)) {
    if (!layout.untold.empty()) {
      refuse({text(name, ": expected a first state, got none; ", layout.untold,
                   "; assign it in stream.state")});
    }
    std::size_t count = 1;
    for (const std::int64_t size : layout.first) count *= static_cast<std::size_t>(size);
    value = {std::vector<T>((count + kElementsInOne<T> - 1) / kElementsInOne<T>), layout.first};
  }
  // The runtime would broadcast a state of one row over a larger batch.
  for (const Tie& tie : layout.ties) {
    if (tie.axis >= value.dims.size() || value.dims[tie.axis] == tie.given) continue;
    const std::int64_t kept = value.dims[tie.axis];
    const std::string expected = tie.is_named ? text("size, ", kept) : text(kept, " rows");
    refuse({text(tie.name, ": expected the state's ", expected, ", got ", tie.given,
                 "; reset the stream, or give ", name, " that size")});
  }
  return value;
}

//: following < held
/** The next value of a state. A call must keep each size that the stream chose. */
template <class T>
Tensor<T> following(std::string_view name, const Tensor<T>& state, const Tensor<T>& fed,
                    Tensor<T> next) {
  for (std::size_t axis = 0; !is_set(state) && axis < fed.dims.size(); ++axis) {
    if (fed.dims[axis] == 0 || fed.dims[axis] == size_of(next, axis)) continue;
    refuse({text(name, ": expected a size on axis ", axis, " that the call keeps, got ",
                 fed.dims[axis], ", which became ", size_of(next, axis),
                 "; assign it in stream.state with the size that the model needs")});
  }
  return next;
}

//: following_cache < held
/** With a cache, the model returns an empty one for its encoder. */
template <class T>
Tensor<T> following_cache(const Tensor<T>& fed, Tensor<T> next) {
  return next.data.empty() ? fed : next;
}
