#include "server/output_format.h"

#include <utility>

#include "base/format.h"

namespace sluice::server {
namespace {

using Kind = chat::OutputFormat::Kind;

constexpr const char* kAnyObject = R"({"type": "object"})";
constexpr size_t kMaxChoices = 5000;

class Reader {
 public:
  std::optional<chat::OutputFormat> read(const Field& body) {
    read_typed(body["response_format"]);
    if (body["text"].is_object()) read_typed(body["text"]["format"]);
    read_typed(body["output_config"]["format"]);
    read_typed(body["output_format"]);
    read_source(Kind::structural_tag, body["structural_tag"]);
    read_sources(body, "guided_");

    const Field vllm = body["structured_outputs"];
    read_sources(vllm, "");
    read_source(Kind::structural_tag, vllm["structural_tag"]);
    if (const Field any = vllm["json_object"]; any.boolean_or(false)) set(Kind::json_schema, kAnyObject, any);
    body.refuse_if_set({"guided_whitespace_pattern"});
    vllm.refuse_if_set({"whitespace_pattern"});
    if (vllm.is_set() && !format_)
      vllm.reject("must have one of json, json_object, regex, choice, grammar and structural_tag");
    if (format_) format_->single_line = vllm["disable_any_whitespace"].boolean_or(false);
    return std::move(format_);
  }

 private:
  // OpenAI's and Anthropic's.
  void read_typed(const Field& field) {
    if (!field) return;
    const std::string& type = field["type"].one_of({"text", "json_object", "json_schema", "structural_tag"});
    if (type == "json_object") set(Kind::json_schema, kAnyObject, field);
    if (type == "structural_tag") set(Kind::structural_tag, field.text(), field);
    if (type != "json_schema") return;
    const Field schema = (field["json_schema"] ? field["json_schema"] : field)["schema"];
    if (!schema) schema.reject("is required");
    set(Kind::json_schema, schema.text(), schema);
  }

  void read_sources(const Field& holder, const std::string& prefix) {
    read_source(Kind::json_schema, holder[prefix + "json"]);
    read_source(Kind::regex, holder[prefix + "regex"]);
    read_source(Kind::choice, holder[prefix + "choice"]);
    read_source(Kind::grammar, holder[prefix + "grammar"]);
  }

  // JSON may come as itself or inside a string.
  void read_source(Kind kind, const Field& field) {
    if (!field) return;
    if (kind == Kind::choice) {
      field.each([](const Field& choice) { choice.string(); });
      if (field.size() == 0 || field.size() > kMaxChoices)
        field.reject(sluice::format("must have 1 to {} entries", kMaxChoices));
    }
    const bool text = kind == Kind::regex || kind == Kind::grammar || field.is_string();
    set(kind, text ? field.string() : field.text(), field);
  }

  void set(Kind kind, std::string source, const Field& field) {
    if (format_) field.reject(sluice::format("cannot be combined with {}", format_->field));
    format_ = {kind, std::move(source), field.path()};
  }

  std::optional<chat::OutputFormat> format_;
};

}  // namespace

std::optional<chat::OutputFormat> read_output_format(const Field& body) { return Reader().read(body); }

}  // namespace sluice::server
