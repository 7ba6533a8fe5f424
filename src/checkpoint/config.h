#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json_fwd.h"

namespace sluice {

// An object in a checkpoint's JSON files. A null counts as absent. A key that is absent without a fallback, or that
// holds the wrong kind of value, raises an Error that names the file and the key.
class Config {
 public:
  // The limits keep a product of two counts, and a sum of a few sizes, inside an int.
  static constexpr int kMaxCount = 1 << 12;
  static constexpr int kMaxSize = 1 << 24;

  // A family has the key `own` in place of the `usual` one.
  struct Spelling {
    std::string_view usual, own;
  };

  // `overrides` is the JSON object of --hf-overrides, or empty. Its keys replace the file's, but for text_config, which
  // is merged at every depth.
  explicit Config(const std::filesystem::path& file, std::string_view overrides = {});

  // The same for a text. Errors call it `file`.
  static Config parse(std::string_view json, std::string file, std::string_view overrides = {});

  // The objects of a text that is a list.
  static std::vector<Config> parse_list(std::string_view json, const std::string& file);

  // With those keys of the JSON object `defaults` that it lacks; a null is not replaced. Asked for a usual key, the
  // result reads the family's own, if it has that.
  Config completed(std::string_view defaults, std::vector<Spelling> spellings) const;

  bool has(std::string_view key) const;
  bool equals(std::string_view key, std::string_view json) const;
  bool is_empty(std::string_view key) const;  // absent, {} or []

  int count(std::string_view key, std::optional<int> fallback = {}) const;   // of layers or heads; 1 to kMaxCount
  int size(std::string_view key, std::optional<int> fallback = {}) const;    // 1 to kMaxSize
  int number(std::string_view key, std::optional<int> fallback = {}) const;  // 0 to kMaxSize
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, std::optional<std::string_view> fallback = {}) const;

  // An absent list is empty, and a lone value is a list of one.
  std::vector<std::string> texts(std::string_view key) const;
  std::vector<int> integers(std::string_view key) const;
  std::vector<double> numbers(std::string_view key) const;
  std::vector<double> positives(std::string_view key) const;
  std::vector<std::vector<int>> integer_lists(std::string_view key) const;

  Config child(std::string_view key) const;
  std::vector<std::pair<std::string, Config>> children() const;

  // The text at `key`, which must be one of `supported`. The first is the default.
  std::string choice(std::string_view key, const std::vector<std::string>& supported) const;

  // Refuses an option that would change the model's results if it were ignored: one that is true or not empty.
  void forbid(std::string_view key) const;

  // Refuses every other key.
  void allow_only(const std::vector<std::string>& keys) const;

  // Fails with "FILE: KEY is VALUE, but `reason`".
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

 private:
  Config() = default;

  std::string_view spelt(std::string_view key) const;
  const Json* find(std::string_view key) const;
  const Json& get(std::string_view key) const;
  std::vector<const Json*> list(std::string_view key) const;
  int whole_number(std::string_view key, std::optional<int> fallback, int least, int most) const;
  Config enter(std::string_view key, const Json& value) const;

  std::shared_ptr<const Json> object_;
  std::vector<Spelling> spellings_;
  std::string file_;
  std::string prefix_;  // the keys that lead here, each followed by a dot
};

// Where a multimodal model keeps its language model's settings; otherwise `config` itself.
Config text_config(const Config& config);

}  // namespace sluice
