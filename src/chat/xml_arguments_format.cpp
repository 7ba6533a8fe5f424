// XGrammar has these syntaxes as styles, but with any whitespace around a value. To the parser that is data, so a
// string could leave its enum or its length. The styles are kept for what only they can express.
#include "chat/xml_arguments_format.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.h"
#include "chat/call_arguments.h"
#include "text/grammar/formats.h"
#include "text/grammar/schema.h"

namespace sluice::chat {
namespace {

using grammar::literal;
using grammar::sequence;

// A limit on its whitespace would make each mask inside a string take a thousand times as long.
Json in_xgrammars_style(const CallSyntax& syntax, const Json& schema) {
  const char* style = syntax.arguments == CallSyntax::Arguments::glm_tags ? "glm_xml" : "qwen_xml";
  return {{"type", "json_schema"}, {"json_schema", schema}, {"style", style}};
}

Json free_value(const CallSyntax& syntax) {
  return grammar::text_without({trim_end(trim_start(syntax.frame.after_value)), syntax.frame.after_arguments});
}

Json tagged(const CallSyntax& syntax, Json name, Json value) {
  const CallSyntax::Frame& frame = syntax.frame;
  return sequence({literal(frame.before_key), std::move(name), literal(frame.after_key), std::move(value),
                   literal(frame.after_value)});
}

// One parameter of a tool.
class Parameter {
 public:
  Parameter(const CallSyntax& syntax, const Json& root, std::string name)
      : syntax_(syntax), root_(root), name_(std::move(name)) {}

  Json format(const Json& schema) {
    add(schema);
    return grammar::either(std::move(alternatives_));
  }

 private:
  void add(const Json& given) {
    if (--steps_left_ < 0) fail("the parameter '{:.64}' has too many alternatives", name_);
    const Json& schema = grammar::resolve(given, root_);
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      if (!schema.contains(key)) continue;
      for (const Json& branch : schema[key]) add(branch);
      return;
    }
    if (schema.contains("const")) return add_value(spelling(schema["const"]));
    if (schema.contains("enum")) {
      std::vector<Json> values;
      for (const Json& value : schema["enum"]) values.push_back(spelling(value));
      return add_value(grammar::either(std::move(values)));
    }
    if (!schema.contains("type")) return add_string(Json::object());
    for (const Json& type : schema["type"]) {
      Json typed = schema;
      typed["type"] = type;
      type == "string" ? add_string(typed) : add_value(grammar::json_value(standing_alone(std::move(typed), root_)));
    }
  }

  void add_string(const Json& schema) {
    if (schema.contains("pattern")) return add_value(grammar::regex(schema["pattern"].get<std::string>()));
    if (schema.contains("format")) {
      const Json alone{{"type", "object"}, {"properties", {{name_, schema}}}, {"required", Json::array({name_})}};
      Json format = in_xgrammars_style(syntax_, alone);
      format["max_whitespace_cnt"] = 1;
      return alternatives_.push_back(std::move(format));
    }
    // The characters that must be there cannot start a closing tag.
    const int64_t least = schema.value("minLength", int64_t{0});
    Json rest = free_value(syntax_);
    if (schema.contains("maxLength"))
      rest["max_chars"] = std::min<int64_t>(schema["maxLength"].get<int64_t>(), INT32_MAX) - least;
    add_value(least == 0 ? rest : sequence({grammar::regex(sluice::format("[^<]{{{}}}", least)), rest}));
  }

  void add_value(Json value) { alternatives_.push_back(tagged(syntax_, literal(name_), std::move(value))); }

  static Json spelling(const Json& value) {
    return literal(value.is_string() ? value.get<std::string>() : to_text(value));
  }

  const CallSyntax& syntax_;
  const Json& root_;
  std::string name_;
  std::vector<Json> alternatives_;
  int steps_left_ = 256;
};

}  // namespace

Json any_xml_arguments(const CallSyntax& syntax) {
  return grammar::repeated(tagged(syntax, grammar::regex("[\\w.$-]+"), free_value(syntax)));
}

Json xml_arguments_format(const CallSyntax& syntax, const Json& schema) {
  const Json& object = grammar::resolve(schema, schema);
  if (object.contains("minProperties") || object.contains("maxProperties") || !object.contains("properties")) {
    return in_xgrammars_style(syntax, schema);
  }

  const Json required = object.value("required", Json::array());
  std::vector<Json> parameters{literal("")};
  for (const auto& entry : object["properties"].items()) {
    Json parameter = Parameter(syntax, schema, entry.key()).format(entry.value());
    const bool needed = std::find(required.begin(), required.end(), entry.key()) != required.end();
    parameters.push_back(needed ? std::move(parameter) : grammar::optional(std::move(parameter)));
  }
  return sequence(std::move(parameters));
}

}  // namespace sluice::chat
