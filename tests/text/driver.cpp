// Answers each line of JSON on standard input with one on standard output: {"result", "seconds"} or {"error"}.
#include <chrono>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "text/jinja/template.h"
#include "text/tokenizer.h"

namespace sluice {
namespace {

class Driver {
 public:
  Json answer(const std::string& line) {
    try {
      const Json result = run(parse_json(line, "the request"));
      return {{"result", result}, {"seconds", seconds_}};
    } catch (const Error& error) {
      return {{"error", error.what()}};
    }
  }

 private:
  template <typename Work>
  auto timed(Work work) {
    const auto start = std::chrono::steady_clock::now();
    auto result = work();
    seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return result;
  }

  // A string, or a list of bytes that need not be UTF-8.
  static std::string bytes_of(const Json& text) {
    if (text.is_string()) return text;
    const std::vector<char> bytes = text;
    return {bytes.begin(), bytes.end()};
  }

  Json stream(const std::vector<Token>& tokens, bool skip_special) {
    Detokenizer detokenizer(*tokenizer_, skip_special);
    std::vector<std::string> pieces;
    pieces.reserve(tokens.size() + 1);
    for (const Token token : tokens) pieces.push_back(detokenizer.push(token));
    pieces.push_back(detokenizer.finish());
    return pieces;
  }

  Json frame(const Json& request) {
    const std::vector<std::string> texts = request.at("texts");
    EncodeOptions options{.add_special_tokens = request.at("add_special"), .truncate_left = request.at("left")};
    if (!request.at("max_tokens").is_null()) options.max_tokens = request.at("max_tokens").get<int>();
    const auto second = texts.size() == 2 ? std::optional<std::string_view>(texts[1]) : std::nullopt;
    const Encoding encoding = tokenizer_->encode(texts[0], second, options);
    return Json::array({encoding.tokens, encoding.types});
  }

  Json run(const Json& request) {
    const std::string action = request.at("action");
    if (action == "parse") {
      const std::string source = request.at("source");
      timed([&] { return &template_.emplace(source); });
      return nullptr;
    }
    if (action == "render") return timed([&] { return template_->render(request.at("variables")); });
    if (action == "load") {
      tokenizer_.reset();
      return timed([&] { return tokenizer_.emplace(request.at("path").get<std::string>()).size(); });
    }
    if (action == "encode") {
      const std::string text = bytes_of(request.at("text"));
      return timed([&] { return tokenizer_->encode(text, request.value("add_special", false)); });
    }
    if (action == "frame") return frame(request);
    if (action == "find") return tokenizer_->find(bytes_of(request.at("text"))).value_or(-1);
    const std::vector<Token> tokens = request.at("tokens");
    const bool skip_special = request.value("skip_special", false);
    if (action == "stream") return stream(tokens, skip_special);
    return timed([&] { return tokenizer_->decode(tokens, skip_special); });
  }

  std::optional<Tokenizer> tokenizer_;
  std::optional<jinja::Template> template_;
  double seconds_ = 0;
};

}  // namespace
}  // namespace sluice

int main() {  // NOLINT(bugprone-exception-escape): any other exception should crash the test
  std::ios::sync_with_stdio(false);
  sluice::Driver driver;
  // Unlike to_text, dump() throws on a string that is not UTF-8.
  for (std::string line; std::getline(std::cin, line);) std::cout << driver.answer(line).dump() << '\n' << std::flush;
}
