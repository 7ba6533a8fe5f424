#include "base/json.h"

#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/file.h"

namespace sluice {
namespace {

// The library's own builder searches an ordered object for every key it adds, which is quadratic, and has no depth
// limit.
class Builder {
 public:
  explicit Builder(std::string_view what) : what_(what) {}
  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t&) { return false; }
  bool start_object(size_t) { return open(); }
  bool start_array(size_t) { return open(); }

  bool key(std::string& name) {
    Container& object = open_.back();
    object.target = object.keys.try_emplace(std::move(name), object.values.size()).first->second;
    return true;
  }

  bool end_array() { return close(std::move(open_.back().values)); }

  bool end_object() {
    Container& container = open_.back();
    std::vector<const std::string*> names(container.values.size());
    for (const auto& [name, index] : container.keys) names[index] = &name;
    Json::object_t object;
    object.reserve(names.size());
    for (size_t i = 0; i < names.size(); ++i) object.emplace_back(*names[i], std::move(container.values[i]));
    return close(std::move(object));
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) {
    const std::string_view message = error.what();
    constexpr size_t kLongestQuote = 300;
    fail("{} is not valid JSON: {}", what_, message.substr(message.find("] ") + 2, kLongestQuote));
  }

 private:
  struct Container {
    Json::array_t values;
    std::unordered_map<std::string, size_t> keys;
    size_t target = SIZE_MAX;  // where the next value goes; a repeated key keeps its place and takes the later value
  };

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Container& parent = open_.back(); parent.target < parent.values.size()) {
      parent.values[parent.target] = std::move(value);
    } else {
      parent.values.push_back(std::move(value));
    }
    return true;
  }

  bool open() {
    if (open_.size() == kMaxJsonDepth) fail("{} is nested more than {} deep", what_, kMaxJsonDepth);
    open_.emplace_back();
    return true;
  }

  bool close(Json value) {
    open_.pop_back();
    return add(std::move(value));
  }

  std::string_view what_;
  std::vector<Container> open_;
  Json root_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  Builder builder(what);
  Json::sax_parse(text, &builder);
  return builder.take();
}

Json read_json(const std::filesystem::path& path) { return parse_json(read_text(path), path.string()); }

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace sluice
