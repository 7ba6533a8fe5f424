#include "chat/reply_format.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.h"

namespace sluice::chat {
namespace {

bool contains(const Markers& markers, std::string_view text) {
  return std::ranges::find(markers, text) != markers.end();
}

bool writes(const CallSyntax& syntax, std::string_view token) {
  return contains(syntax.openers, token) || contains(syntax.name_ends, token) || contains(syntax.separators, token);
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
  const Syntax* named = nullptr;
  for (const Syntax& syntax : syntaxes) {
    const bool has_name = contains(syntax.names, name);
    if ((name.empty() || has_name) && std::ranges::all_of(syntax.signs, shown)) return &syntax;
    if (has_name) named = &syntax;
    names.insert(names.end(), syntax.names.begin(), syntax.names.end());
  }
  if (name.empty() || named) return named;
  names.erase(std::unique(names.begin(), names.end()), names.end());
  fail("{} '{}' is unknown. Leave the flag out, or use one of: {}, none", flag, name, join(names, ", "));
}

// Its tokenizers have had two frames, and one parser reads both.
CallSyntax mistral(Markers signs, const CallSyntax::Frame& frame) {
  return {.names = {"mistral"},
          .signs = std::move(signs),
          .openers = {"[TOOL_CALLS]"},
          .name_ends = {"[CALL_ID]", "[ARGS]", "{"},
          .separators = {",", "]"},
          .ids = CallSyntax::Ids::nine_characters,
          .frame = frame};
}

const std::vector<CallSyntax>& call_syntaxes() {
  static const std::vector<CallSyntax> syntaxes{
      {.names = {"qwen3_xml", "qwen3_coder"},
       .signs = {"<tool_call>", "<function=", "<parameter="},
       .openers = {"<tool_call>", "<function="},
       .separators = {"</tool_call>"},
       .json = false,
       .frame = {"", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", "\n", ""}},
      {.names = {"hermes"},
       .signs = {"<tool_call>\n", R"({"name")"},
       .openers = {"<tool_call>"},
       .separators = {"</tool_call>"},
       .frame = {"", "<tool_call>\n{\"name\": \"", R"(", "arguments": )", "}\n</tool_call>", "\n", ""}},
      {.names = {"llama3_json", "llama4_json"},
       .signs = {"ipython<|end_header_id|>", R"("parameters": )"},
       .openers = {"<|python_tag|>"},
       .separators = {";"},
       .frame = {"", R"({"name": ")", R"(", "parameters": )", "}", "; ", ""}},
      mistral({"[TOOL_CALLS]", "[ARGS]"}, {"", "[TOOL_CALLS]", "[ARGS]", "", "", ""}),
      mistral({"[TOOL_CALLS]"}, {"[TOOL_CALLS][", R"({"name": ")", R"(", "arguments": )", "}", ", ", "]"}),
      {.names = {"kimi_k2"},
       .signs = {"<|tool_calls_section_begin|>"},
       .openers = {"<|tool_calls_section_begin|>", "<|tool_call_begin|>"},
       .name_ends = {"<|tool_call_argument_begin|>"},
       .separators = {"<|tool_call_end|>", "<|tool_calls_section_end|>"},
       .ids = CallSyntax::Ids::name_and_index,
       .frame = {"<|tool_calls_section_begin|>", "<|tool_call_begin|>functions.", "<|tool_call_argument_begin|>",
                 "<|tool_call_end|>", "", "<|tool_calls_section_end|>"}},
  };
  return syntaxes;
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
  return choose(call_syntaxes(), "--tool-call-parser", name, template_source);
}

bool is_call_markup(std::string_view token) {
  return std::ranges::any_of(call_syntaxes(), [&](const CallSyntax& syntax) { return writes(syntax, token); });
}

bool ReplyFormat::has_call_grammar() const {
  return calls && (must_call || tools_left_out || std::ranges::any_of(tools, &Tool::strict));
}

const Tool* ReplyFormat::find_tool(std::string_view name) const {
  const auto tool = std::ranges::find(tools, name, &Tool::name);
  return tool == tools.end() ? nullptr : &*tool;
}

bool ReplyFormat::is_markup(std::string_view token) const {
  if (reasoning && (token == reasoning->open || token == reasoning->close)) return true;
  return calls && writes(*calls, token);
}

}  // namespace sluice::chat
