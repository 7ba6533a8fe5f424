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

constexpr std::string_view kHarmonyMarkup = "<|start|><|channel|><|constrain|><|message|>";

bool holds(const Markers& markers, std::string_view token) {
  return std::ranges::any_of(markers, [&](std::string_view marker) { return marker.find(token) != marker.npos; });
}

bool writes(const CallSyntax& syntax, std::string_view token) {
  const CallSyntax::Frame& frame = syntax.frame;
  return holds(syntax.openers, token) || holds(syntax.name_ends, token) || holds(syntax.separators, token) ||
         holds({frame.before_key, frame.after_key, frame.after_value}, token) ||
         (syntax.arguments == CallSyntax::Arguments::gemma && token == kGemmaQuote);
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

// A JSON list of {"name", "arguments"} between two markers.
CallSyntax json_list(Markers names, Markers signs, std::string_view start, std::string_view end) {
  Markers separators{",", "]"};
  if (end.size() > 1) separators.push_back(end.substr(1));
  return {.names = std::move(names),
          .signs = std::move(signs),
          .openers = {start.substr(0, start.size() - 1)},
          .separators = std::move(separators),
          .frame = {start, R"({"name": ")", R"(", "arguments": )", "}", ", ", end}};
}

// GLM-4.7 leaves out the newlines of GLM-4.5, and one parser reads both.
CallSyntax glm(std::string_view name, std::string_view sign, const CallSyntax::Frame& frame) {
  return {.names = {name},
          .signs = {"<tool_call>", sign},
          .openers = {"<tool_call>"},
          .arguments = CallSyntax::Arguments::glm_tags,
          .frame = frame};
}

const std::vector<CallSyntax>& call_syntaxes() {
  using enum CallSyntax::Arguments;
  static const std::vector<CallSyntax> syntaxes{
      {.names = {"qwen3_xml", "qwen3_coder"},
       .signs = {"<tool_call>", "<function=", "<parameter="},
       .openers = {"<tool_call>", "<function="},
       .separators = {"</tool_call>"},
       .arguments = qwen_tags,
       .frame = {"", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", "\n", "", "", "<parameter=", ">\n",
                 "\n</parameter>\n"}},
      glm("glm45", "</arg_key>\n<arg_value>",
          {"", "<tool_call>", "\n", "</tool_call>", "\n", "", "", "<arg_key>", "</arg_key>\n<arg_value>",
           "</arg_value>\n"}),
      glm("glm47", "<arg_key>",
          {"", "<tool_call>", "", "</tool_call>", "", "", "", "<arg_key>", "</arg_key><arg_value>", "</arg_value>"}),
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
      {.names = {"deepseek_v3"},
       .signs = {"<｜tool▁calls▁begin｜>", "```json"},
       .openers = {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"},
       .name_ends = {"\n", "```", "{"},
       .separators = {"```", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"},
       .frame = {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n",
                 "\n```<｜tool▁call▁end｜>", "\n", "<｜tool▁calls▁end｜>"}},
      {.names = {"deepseek_v31"},
       .signs = {"<｜tool▁calls▁begin｜>"},
       .openers = {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"},
       .name_ends = {"<｜tool▁sep｜>"},
       .separators = {"<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"},
       .frame = {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "",
                 "<｜tool▁calls▁end｜>"}},
      {.names = {"openai"},
       .signs = {"<|channel|>commentary", "functions."},
       .openers = {"<|channel|>commentary to=functions."},
       .name_ends = {" <|constrain|>json<|message|>"},
       .frame = {"", "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "", "", ""},
       .one_a_turn = true},
      {.names = {"gemma4"},
       .signs = {"<|tool_call>call:"},
       .openers = {"<|tool_call>call:"},
       .separators = {"<tool_call|>"},
       .arguments = gemma,
       .frame = {"", "<|tool_call>call:", "", "<tool_call|>", "", ""}},
      {.names = {"cohere_command3", "cohere_command4"},
       .signs = {"<|START_ACTION|>"},
       .openers = {"<|START_ACTION|>"},
       .separators = {",", "]", "<|END_ACTION|>"},
       .frame = {"<|START_ACTION|>[\n", R"(", "tool_name": ")", R"(", "parameters": )", "}", ",\n", "\n]<|END_ACTION|>",
                 R"(    {"tool_call_id": ")"}},
      {.names = {"command_r"},
       .signs = {"Action:\n```json", R"("tool_name")"},
       .openers = {"Action: ```json", "Action:\n```json"},
       .separators = {",", "]", "```"},
       .frame = {"Action: ```json\n[\n", "    {\n        \"tool_name\": \"", "\",\n        \"parameters\": ", "\n    }",
                 ",\n", "\n]\n```"}},
      {.names = {"glm4"},
       .signs = {"<|observation|>", "metadata"},
       .openers = {"<|assistant|>"},
       .frame = {"", "", "\n", "", "<|assistant|>", ""},
       .named_messages = true},
      json_list({"granite"}, {"<|tool_call|> followed by a JSON list"}, "<|tool_call|>[", "]"),
      json_list({"nemotron_json"}, {"<TOOLCALL>["}, "<TOOLCALL>[", "]</TOOLCALL>"),
      json_list({"phi4_mini_json"}, {"functools["}, "functools[", "]"),
      {.names = {"olmo3"},
       .signs = {"<functions>", "<function_calls>"},
       .openers = {"<function_calls>"},
       .separators = {",", "</function_calls>"},
       .arguments = python,
       .frame = {"<function_calls>", "", "(", ")", "\n", "</function_calls>"}},
      {.names = {"pythonic", "llama4_pythonic"},
       .signs = {"[func_name1(params_name1="},
       .openers = {"<|python_start|>"},
       .separators = {",", "]", "<|python_end|>"},
       .arguments = python,
       .frame = {"[", "", "(", ")", ", ", "]"}},
  };
  return syntaxes;
}

}  // namespace

const ReasoningSyntax* choose_reasoning_syntax(std::string_view name, std::string_view template_source) {
  static const std::vector<ReasoningSyntax> syntaxes{
      {.names = {"openai_gptoss"},
       .signs = {"<|channel|>analysis<|message|>"},
       .open = "<|channel|>analysis<|message|>",
       .close = "<|end|>",
       .harmony = true},
      {.names = {"granite"},
       .signs = {"<think></think>", "<response></response>"},
       .open = "<think>",
       .close = "</think>",
       .wrappers = {{"<response>", "</response>", true}}},
      {.names = {"qwen3", "deepseek_r1", "deepseek_v3", "kimi_k2", "glm45", "olmo3", "nemotron_v3"},
       .signs = {"<think>"},
       .open = "<think>",
       .close = "</think>"},
      {.names = {"mistral"}, .signs = {"[THINK]"}, .open = "[THINK]", .close = "[/THINK]"},
      {.names = {"gemma4"}, .signs = {"<|channel>thought"}, .open = "<|channel>thought", .close = "<channel|>"},
      {.names = {"cohere_command3", "cohere_command4"},
       .signs = {"<|START_THINKING|>"},
       .open = "<|START_THINKING|>",
       .close = "<|END_THINKING|>",
       .wrappers = {{"<|START_RESPONSE|>", "<|END_RESPONSE|>"}, {"<|START_TEXT|>", "<|END_TEXT|>"}}},
  };
  return choose(syntaxes, "--reasoning-parser", name, template_source);
}

const CallSyntax* choose_call_syntax(std::string_view name, std::string_view template_source) {
  return choose(call_syntaxes(), "--tool-call-parser", name, template_source);
}

bool is_call_markup(std::string_view token) {
  return holds({kHarmonyMarkup}, token) ||
         std::ranges::any_of(call_syntaxes(), [&](const CallSyntax& syntax) { return writes(syntax, token); });
}

bool ReplyFormat::has_call_grammar() const {
  return calls && (must_call || tools_left_out || std::ranges::any_of(tools, &Tool::strict));
}

const Tool* ReplyFormat::find_tool(std::string_view name) const {
  const auto tool = std::ranges::find(tools, name, &Tool::name);
  return tool == tools.end() ? nullptr : &*tool;
}

bool ReplyFormat::is_markup(std::string_view token) const {
  if (reasoning && holds({reasoning->open, reasoning->close, reasoning->harmony ? kHarmonyMarkup : ""}, token))
    return true;
  return calls && writes(*calls, token);
}

}  // namespace sluice::chat
