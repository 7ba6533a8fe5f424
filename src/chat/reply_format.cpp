#include "chat/reply_format.h"

#include <algorithm>
#include <string>

#include "base/error.h"

namespace sluice::chat {
namespace {

bool contains(const Markers& markers, std::string_view text) {
  return std::ranges::find(markers, text) != markers.end();
}

// Quotes and newlines are escaped in some templates and not in others.
std::string unescape(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    const bool escaped = source[i] == '\\' && i + 1 < source.size();
    if (escaped) ++i;
    text += escaped && source[i] == 'n' ? '\n' : source[i];
  }
  return text;
}

template <typename Syntax>
const Syntax* choose(const std::vector<Syntax>& syntaxes, std::string_view flag, std::string_view name,
                     std::string_view template_source) {
  if (name == "none") return nullptr;
  const std::string source = unescape(template_source);
  const auto shown = [&](std::string_view sign) { return source.find(sign) != std::string::npos; };

  std::vector<std::string> names;
  for (const Syntax& syntax : syntaxes) {
    if (name.empty() ? std::ranges::all_of(syntax.signs, shown) : contains(syntax.names, name)) return &syntax;
    names.insert(names.end(), syntax.names.begin(), syntax.names.end());
  }
  if (name.empty()) return nullptr;
  fail("{} '{}' is unknown. Leave the flag out, or use one of: {}, none", flag, name, join(names, ", "));
}

}  // namespace

const ReasoningSyntax* choose_reasoning_syntax(std::string_view name, std::string_view template_source) {
  static const std::vector<ReasoningSyntax> syntaxes{
      {.names = {"qwen3", "deepseek_r1", "kimi_k2"}, .signs = {"<think>"}, .open = "<think>", .close = "</think>"},
      {.names = {"mistral"}, .signs = {"[THINK]"}, .open = "[THINK]", .close = "[/THINK]"},
  };
  return choose(syntaxes, "--reasoning-parser", name, template_source);
}

const CallSyntax* choose_call_syntax(std::string_view name, std::string_view template_source) {
  static const std::vector<CallSyntax> syntaxes{
      {.names = {"qwen3_xml", "qwen3_coder"},
       .signs = {"<tool_call>", "<function=", "<parameter="},
       .openers = {"<tool_call>", "<function="},
       .separators = {"</tool_call>"},
       .json = false},
      {.names = {"hermes"},
       .signs = {"<tool_call>\n", R"({"name")"},
       .openers = {"<tool_call>"},
       .separators = {"</tool_call>"}},
      {.names = {"llama3_json", "llama4_json"},
       .signs = {"ipython<|end_header_id|>", R"("parameters": )"},
       .openers = {"<|python_tag|>"},
       .separators = {";"}},
      {.names = {"mistral"},
       .signs = {"[TOOL_CALLS]"},
       .openers = {"[TOOL_CALLS]"},
       .name_ends = {"[CALL_ID]", "[ARGS]", "{"},
       .separators = {",", "]"},
       .ids = CallSyntax::Ids::nine_characters},
      {.names = {"kimi_k2"},
       .signs = {"<|tool_calls_section_begin|>"},
       .openers = {"<|tool_calls_section_begin|>", "<|tool_call_begin|>"},
       .name_ends = {"<|tool_call_argument_begin|>"},
       .separators = {"<|tool_call_end|>", "<|tool_calls_section_end|>"},
       .ids = CallSyntax::Ids::name_and_index},
  };
  return choose(syntaxes, "--tool-call-parser", name, template_source);
}

const Tool* ReplyFormat::find_tool(std::string_view name) const {
  const auto tool = std::ranges::find(tools, name, &Tool::name);
  return tool == tools.end() ? nullptr : &*tool;
}

bool ReplyFormat::is_markup(std::string_view token) const {
  if (reasoning && (token == reasoning->open || token == reasoning->close)) return true;
  return calls &&
         (contains(calls->openers, token) || contains(calls->name_ends, token) || contains(calls->separators, token));
}

}  // namespace sluice::chat
