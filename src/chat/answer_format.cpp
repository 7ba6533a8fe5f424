#include "chat/answer_format.h"

#include <utility>

#include "base/error.h"
#include "chat/python_arguments_format.h"
#include "chat/xml_arguments_format.h"
#include "text/grammar/formats.h"
#include "text/grammar/grammar.h"
#include "text/grammar/schema.h"

namespace sluice::chat {
namespace {

using grammar::either;
using grammar::literal;
using grammar::sequence;
using Arguments = CallSyntax::Arguments;

Json text_format(const OutputFormat& output) {
  using Kind = OutputFormat::Kind;
  if (output.kind == Kind::regex) return grammar::marked_regex(output.source);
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

Json json_arguments_format(Json schema, const CallSyntax& syntax) {
  Json format = grammar::json_value(std::move(schema));
  if (syntax.arguments == Arguments::gemma) format["style"] = "gemma";
  return format;
}

bool has_tags(const CallSyntax& syntax) { return !syntax.frame.before_key.empty(); }

Json arguments_format(Json schema, const CallSyntax& syntax) {
  if (!schema.contains("$ref")) schema.emplace("type", "object");
  schema = grammar::enforceable_schema(std::move(schema));
  if (grammar::resolve(schema, schema).value("type", Json()) != "object") fail("its `type` must be 'object'");
  if (syntax.arguments == Arguments::python) return python_arguments_format(schema);
  return has_tags(syntax) ? xml_arguments_format(syntax, schema) : json_arguments_format(std::move(schema), syntax);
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
  const CallSyntax& syntax = *reply.calls;
  if (syntax.arguments == Arguments::python) return any_python_arguments();
  return has_tags(syntax) ? any_xml_arguments(syntax) : json_arguments_format({{"type", "object"}}, syntax);
}

Json calls_format(const ReplyFormat& reply) {
  const CallSyntax::Frame& frame = reply.calls->frame;
  const Json index = reply.calls->ids == CallSyntax::Ids::name_and_index ? grammar::regex(":[0-9]{1,6}") : literal("");
  std::vector<Json> calls;
  calls.reserve(reply.tools.size());
  for (const Tool& tool : reply.tools) {
    calls.push_back(sequence({literal(tool.name), index, literal(frame.after_name), arguments_format(tool, reply)}));
  }
  const Json number = frame.before_number.empty()
                          ? literal("")
                          : sequence({literal(frame.before_number), grammar::regex("[0-9]{1,6}")});
  const Json call =
      sequence({number, literal(frame.before_name), either(std::move(calls)), literal(frame.after_arguments)});
  const Json more = reply.one_call || reply.calls->one_a_turn
                        ? literal("")
                        : grammar::repeated(sequence({literal(frame.between), call}));
  return sequence({literal(frame.start), call, more, literal(frame.end)});
}

Json as_answer(const ReplyFormat& reply, Json text) {
  return reply.has_headers() ? sequence({literal("<|channel|>final<|message|>"), std::move(text)}) : text;
}

Json text_or_named_messages_format(const ReplyFormat& reply) {
  const CallSyntax::Frame& frame = reply.calls->frame;
  std::vector<std::string> starts{std::string(frame.between)};
  for (const Tool& tool : reply.tools) starts.push_back(sluice::format("{}{}{{", tool.name, frame.after_name));
  const Json calls = calls_format(reply);
  return either({calls, sequence({grammar::text_without({starts.begin(), starts.end()}),
                                  grammar::optional(sequence({literal(frame.between), calls}))})});
}

Json text_or_calls_format(const ReplyFormat& reply) {
  if (reply.calls->named_messages) return text_or_named_messages_format(reply);
  const Json text = grammar::text_without(reply.calls->openers);
  if (reply.has_headers()) return either({as_answer(reply, text), calls_format(reply)});
  if (!reply.calls->is_bare()) return sequence({text, grammar::optional(calls_format(reply))});
  const char* start = reply.calls->arguments == Arguments::python ? "[^\\[<\\s]" : "[^{<\\s]";
  return either({sequence({grammar::regex(start), text}), calls_format(reply)});
}

Json content_format(const ReplyFormat& reply, const std::optional<OutputFormat>& output) {
  if (!output) return reply.must_call ? calls_format(reply) : text_or_calls_format(reply);
  Json text;
  try {
    text = as_answer(reply, text_format(*output));
  } catch (const Error& error) {
    reject(output->field, "{} cannot be used: {}", output->field, error.what());
  }
  // A structural tag describes the calls itself.
  if (output->kind == OutputFormat::Kind::structural_tag && reply.has_call_grammar()) {
    reject(output->field, "{} cannot be combined with strict tools or a tool_choice that limits calls", output->field);
  }
  if (!reply.calls || output->kind == OutputFormat::Kind::structural_tag) return text;
  return reply.must_call ? calls_format(reply) : either({std::move(text), calls_format(reply)});
}

}  // namespace

AnswerFormat answer_format(const ReplyFormat& reply, const std::optional<OutputFormat>& output) {
  const Json content = content_format(reply, output);
  return {to_text(reply.has_headers() ? sequence({literal("<|start|>assistant"), content}) : content),
          output && output->kind == OutputFormat::Kind::regex};
}

}  // namespace sluice::chat
