#include "chat/answer_format.h"

#include <utility>

#include "base/error.h"
#include "chat/xml_arguments_format.h"
#include "text/grammar/formats.h"
#include "text/grammar/grammar.h"
#include "text/grammar/schema.h"

namespace sluice::chat {
namespace {

using grammar::either;
using grammar::literal;
using grammar::sequence;

Json text_format(const OutputFormat& output) {
  using Kind = OutputFormat::Kind;
  if (output.kind == Kind::regex) return grammar::regex(output.source);
  if (output.kind == Kind::grammar) return grammar::rules(output.source);
  const Json source = parse_json(output.source, "it");
  if (output.kind == Kind::structural_tag) return grammar::structural_tag(source);
  if (output.kind == Kind::choice) {
    std::vector<Json> choices;
    for (const Json& choice : source) choices.push_back(literal(choice.get<std::string>()));
    return either(std::move(choices));
  }
  Json schema = grammar::enforceable_schema(source);
  return output.single_line ? grammar::rules(grammar::single_line_grammar(to_text(schema)))
                            : grammar::json_value(std::move(schema));
}

Json arguments_format(Json schema, const CallSyntax& syntax) {
  if (!schema.contains("$ref")) schema.emplace("type", "object");
  schema = grammar::enforceable_schema(std::move(schema));
  if (grammar::resolve(schema, schema).value("type", Json()) != "object") fail("its `type` must be 'object'");
  return syntax.json ? grammar::json_value(std::move(schema)) : xml_arguments_format(schema);
}

// A call that is forced follows its schema as far as that can be enforced. Only `strict` is a promise.
Json arguments_format(const Tool& tool, const ReplyFormat& reply) {
  try {
    if (tool.strict || reply.must_call) {
      const std::string schema = tool.parameters.empty() ? R"({"properties": {}})" : tool.parameters;
      return arguments_format(parse_json(schema, "it"), *reply.calls);
    }
  } catch (const std::exception& error) {
    if (tool.strict) reject("tools", "tools has the strict tool '{:.64}', but {}", tool.name, error.what());
  }
  return reply.calls->json ? grammar::json_value({{"type", "object"}}) : any_xml_arguments();
}

Json calls_format(const ReplyFormat& reply) {
  const CallSyntax::Frame& frame = reply.calls->frame;
  const Json index = reply.calls->ids == CallSyntax::Ids::name_and_index ? grammar::regex(":[0-9]{1,6}") : literal("");
  std::vector<Json> calls;
  calls.reserve(reply.tools.size());
  for (const Tool& tool : reply.tools) {
    calls.push_back(sequence({literal(tool.name), index, literal(frame.after_name), arguments_format(tool, reply)}));
  }
  const Json call = sequence({literal(frame.before_name), either(std::move(calls)), literal(frame.after_arguments)});
  const Json more = reply.one_call ? literal("") : grammar::repeated(sequence({literal(frame.between), call}));
  return sequence({literal(frame.start), call, more, literal(frame.end)});
}

Json text_or_calls_format(const ReplyFormat& reply) {
  const Json text = grammar::text_without(reply.calls->openers);
  if (!reply.calls->is_bare()) return sequence({text, grammar::optional(calls_format(reply))});
  return either({sequence({grammar::regex("[^{<\\s]"), text}), calls_format(reply)});
}

}  // namespace

std::string answer_format(const ReplyFormat& reply, const std::optional<OutputFormat>& output) {
  if (!output) return to_text(reply.must_call ? calls_format(reply) : text_or_calls_format(reply));
  Json text;
  try {
    text = text_format(*output);
  } catch (const Error& error) {
    reject(output->field, "{} cannot be used: {}", output->field, error.what());
  }
  // A structural tag describes the calls itself.
  if (output->kind == OutputFormat::Kind::structural_tag && reply.has_call_grammar()) {
    reject(output->field, "{} cannot be combined with strict tools or a tool_choice that limits calls", output->field);
  }
  if (!reply.calls || output->kind == OutputFormat::Kind::structural_tag) return to_text(text);
  return to_text(reply.must_call ? calls_format(reply) : either({std::move(text), calls_format(reply)}));
}

}  // namespace sluice::chat
