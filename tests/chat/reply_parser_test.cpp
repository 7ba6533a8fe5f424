#include "chat/reply_parser.h"

#include <gmock/gmock.h>

#include <random>

#include "base/format.h"
#include "printing.h"

namespace sluice::chat {
namespace {

using Reason = Finish::Reason;

Piece text(std::string value) { return {Piece::Kind::text, std::move(value)}; }
Piece reasoning(std::string value) { return {Piece::Kind::reasoning, std::move(value)}; }
Piece call(std::string name) { return {Piece::Kind::call, std::move(name)}; }
Piece arguments(std::string json) { return {Piece::Kind::arguments, std::move(json)}; }

constexpr const char* kSchema = R"({
  "properties": {
    "old": {"type": "string"},
    "k": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "tags": {"type": ["array", "null"]},
    "pos": {"$ref": "#/$defs/Point"},
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "maybe": {"oneOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]},
    "code": {"allOf": [{"$ref": "#/$defs/Code"}]},
    "either": {"type": ["string", "integer"]},
    "fixed": {"const": "1"},
    "flag": {"type": "boolean"},
    "ratio": {"type": "number"},
    "loop": {"$ref": "#/properties/loop"},
    "lost": {"$ref": "#/$defs/Missing"}
  },
  "$defs": {"Point": {"type": "object"}, "Code": {"enum": ["7", "8"]}}
})";

struct Setting {
  std::string_view calls = "qwen3_xml";
  std::string_view reasoning = "qwen3";
  bool thinking = false;
  bool one_call = false;
  bool out_of_tokens = false;
  GenerationOptions options;

  ReplyFormat format() const {
    return {.reasoning = choose_reasoning_syntax(reasoning, ""),
            .starts_in_reasoning = thinking,
            .calls = choose_call_syntax(calls, ""),
            .tools = {{.name = "ls"}, {.name = "edit", .parameters = kSchema}},
            .one_call = one_call};
  }
};

struct Reply {
  Pieces pieces;
  Finish finish;
};

bool starts_character(std::string_view text, size_t at) { return at == text.size() || (text[at] & 0xC0) != 0x80; }

// Feeds `written` in whole characters, about `step()` bytes at a time.
Reply parse_in_steps(std::string_view written, const Setting& setting, const std::function<size_t()>& step) {
  const ReplyFormat format = setting.format();
  ReplyParser parser(format, setting.options);
  Reply reply;
  while (!written.empty() && !parser.stopped()) {
    size_t size = std::min(step(), written.size());
    while (!starts_character(written, size)) ++size;
    Pieces pieces;
    parser.push(written.substr(0, size), true, pieces);
    written.remove_prefix(size);
    for (const Piece& piece : pieces) {
      EXPECT_TRUE(starts_character(piece.text, 0)) << piece;
      append(reply.pieces, piece.kind, piece.text);
    }
  }
  reply.finish = parser.finish(setting.out_of_tokens, reply.pieces);
  return reply;
}

// Also checks that the way in which the text arrives makes no difference.
Reply parse(std::string_view written, const Setting& setting = {}) {
  Reply whole = parse_in_steps(written, setting, [&] { return written.size(); });
  std::mt19937 random(written.size());
  for (const size_t most : {1, 3, 7, 20}) {
    const Reply divided = parse_in_steps(written, setting, [&] { return 1 + random() % most; });
    EXPECT_EQ(divided.pieces, whole.pieces) << "in steps of up to " << most << ": " << written;
    EXPECT_EQ(divided.finish.reason, whole.finish.reason) << written;
    EXPECT_EQ(divided.finish.matched, whole.finish.matched) << written;
  }
  return whole;
}

void expect_reply(std::string_view written, const Setting& setting, const Pieces& pieces, Reason reason) {
  const Reply reply = parse(written, setting);
  EXPECT_EQ(reply.pieces, pieces) << written;
  EXPECT_EQ(reply.finish.reason, reason) << written;
}

// What has been passed on before the reply ends.
Pieces streamed(std::string_view written, const Setting& setting = {}) {
  const ReplyFormat format = setting.format();
  Pieces pieces;
  ReplyParser(format, setting.options).push(written, true, pieces);
  return pieces;
}

std::string xml_call(const std::string& name, const std::vector<std::pair<std::string, std::string>>& parameters = {}) {
  std::string written = "<tool_call>\n<function=" + name + ">\n";
  for (const auto& [key, value] : parameters) {
    written += sluice::format("<parameter={}>\n{}\n</parameter>\n", key, value);
  }
  return written + "</function>\n</tool_call>";
}

void expect_value(const std::string& key, const std::string& written, const std::string& json) {
  expect_reply(xml_call("edit", {{key, written}}), {}, {call("edit"), arguments("{\"" + key + "\": " + json + "}")},
               Reason::tool_calls);
}

TEST(XmlCalls, WhitespaceIsData) {
  expect_value("old", "\tx = 1\n", R"("\tx = 1\n")");
  expect_value("old", "\n\n  a  \n\n", R"("\n\n  a  \n\n")");
  expect_value("old", "a\r\n", R"("a\r\n")");
  expect_value("old", "", R"("")");
  expect_value("zip", " a b c d ", R"(" a b c d ")");
}

TEST(XmlCalls, AStringMayHoldAnything) {
  expect_value("old", "\"é🌍\"\\", R"("\"é🌍\"\\")");
  expect_value("old", "{\"x\": 1}", R"("{\"x\": 1}")");
  expect_value("old", "a</parameter> b <function=ls></function>", R"("a</parameter> b <function=ls></function>")");
  expect_value("old", "<tool_call></think>", R"("<tool_call></think>")");
}

TEST(XmlCalls, TypesAreFoundBehindIndirection) {
  expect_reply(xml_call("edit", {{"k", "3"}, {"tags", R"(["a"])"}, {"pos", R"({"x":1})"}, {"zip", "10115"}}), {},
               {call("edit"), arguments(R"({"k": 3, "tags": ["a"], "pos": {"x":1}, "zip": "10115"})")},
               Reason::tool_calls);
  expect_value("zip", "12", R"("12")");
  expect_value("code", "7", R"("7")");
  expect_value("fixed", "1", R"("1")");
  expect_value("either", "12", "12");
  expect_value("either", "1.5", R"("1.5")");
  expect_value("ratio", " 12345678901234567890123.5 ", "12345678901234567890123.5");
  expect_value("k", "three", R"("three")");
}

TEST(XmlCalls, AValueOfUnknownTypeIsJsonIfItCanBe) {
  for (const char* key : {"loop", "lost", "undeclared"}) {
    expect_value(key, "[1]", "[1]");
    expect_value(key, "word", R"("word")");
  }
}

TEST(XmlCalls, PythonSpellingsCountWhereTheTypeAllowsThem) {
  for (const char* key : {"maybe", "k", "tags", "zip"}) expect_value(key, "None", "null");
  expect_value("flag", "True", "true");
  expect_value("flag", "False", "false");
  expect_value("old", "None", R"("None")");
  expect_value("zip", "True", R"("True")");
  expect_value("zip", "None of it", R"("None of it")");
}

TEST(XmlCalls, MissingTagsAreForgiven) {
  const Pieces ls{call("ls"), arguments("{}")};
  const Pieces edit{call("edit"), arguments(R"({"old": "a"})")};
  expect_reply("Checking.\n\n<function=ls>\n</function>\n</tool_call>", {},
               {text("Checking."), call("ls"), arguments("{}")}, Reason::tool_calls);
  expect_reply("<tool_call>\n<function=ls>\n</function>", {}, ls, Reason::tool_calls);
  expect_reply("<tool_call>\n<function=ls>\n</tool_call>", {}, ls, Reason::tool_calls);
  expect_reply("<function=edit><parameter=old>a</parameter>", {}, edit, Reason::tool_calls);
  expect_reply("<function=edit>\n<parameter=old>\na\n</function>\n</tool_call>", {}, edit, Reason::tool_calls);
}

TEST(XmlCalls, WhatIsNoCallStaysText) {
  for (const char* written : {"Use <function=other> here.", "The <tool_call> tag opens one.", "a < b <tool", "end \n",
                              "<tool_call>\n<function=two words>", R"({"name": "ls", "arguments": {}})"}) {
    expect_reply(written, {}, {text(written)}, Reason::stop);
  }
  expect_reply(xml_call("ls"), {.calls = "none"}, {text(xml_call("ls"))}, Reason::stop);
}

TEST(XmlCalls, SeveralCallsWithTextAround) {
  const std::string written = "First.\n\n" + xml_call("ls") + "\n" + xml_call("undeclared") + "\nDone.";
  expect_reply(written, {},
               {text("First."), call("ls"), arguments("{}"), call("undeclared"), arguments("{}"), text("\nDone.")},
               Reason::tool_calls);
  expect_reply(written, {.one_call = true}, {text("First."), call("ls"), arguments("{}"), text("\nDone.")},
               Reason::tool_calls);
}

TEST(Calls, ArgumentsStreamAndACallThatIsCutStaysOpen) {
  const Pieces open{call("edit"), arguments(R"({"old": "rm -r /tm)")};
  const std::string xml = "<tool_call>\n<function=edit>\n<parameter=old>\nrm -r /tm";
  const std::string json = R"(<tool_call>{"name": "edit", "arguments": {"old": "rm -r /tm)";
  EXPECT_EQ(streamed(xml), open);
  EXPECT_EQ(streamed(json, {.calls = "hermes"}), open);
  expect_reply(xml, {.out_of_tokens = true}, open, Reason::length);
  expect_reply(xml, {}, open, Reason::stop);
  expect_reply(json, {.calls = "hermes", .out_of_tokens = true}, open, Reason::length);
  expect_reply(xml + "p/x", {.options = {.stop = {"p/"}}}, open, Reason::stop);
}

TEST(JsonCalls, EveryFamily) {
  const std::string value = R"({"old": "} \" ]", "pos": {"x": [1]}})";
  const std::vector<std::pair<std::string_view, std::string>> replies{
      {"hermes", "<tool_call>\n{\"name\": \"edit\", \"arguments\": " + value +
                     "}\n</tool_call>\n<tool_call>\n{\"name\": \"ls\", \"arguments\": {}}\n</tool_call>"},
      {"hermes", R"(<tool_call>{"arguments": )" + value + R"(, "name": "edit"}</tool_call><tool_call>{"name":"ls"})"},
      {"hermes", R"({"name": "edit", "arguments": )" + value + R"(}<tool_call>{"name": "ls", "arguments": "{}"})"},
      {"llama3_json", R"({"name": "edit", "parameters": )" + value + R"(}; {"name": "ls", "parameters": {}})"},
      {"llama3_json", R"(<|python_tag|>{"type": "function", "name": "edit", "parameters": )" + value +
                          R"(} {"name": "ls", "parameters": {}})"},
      {"mistral", R"([TOOL_CALLS] [{"name": "edit", "arguments": )" + value +
                      R"(, "id": "abcdefghi"}, {"name": "ls", "arguments": {}}])"},
      {"mistral", "[TOOL_CALLS]edit[CALL_ID]abcdefghi[ARGS]" + value + "[TOOL_CALLS]ls[ARGS]{}"},
      {"mistral", "[TOOL_CALLS]edit" + value + "[TOOL_CALLS]ls{}"},
      {"phi4_mini_json",
       R"(functools[{"name": "edit", "arguments": )" + value + R"(}, {"name": "ls", "arguments": {}}])"},
      {"granite", R"(<|tool_call|>[{"name": "edit", "arguments": )" + value + R"(}, {"name": "ls", "arguments": {}}])"},
      {"kimi_k2", "<|tool_calls_section_begin|><|tool_call_begin|>functions.edit:0<|tool_call_argument_begin|>" +
                      value +
                      "<|tool_call_end|>\n<|tool_call_begin|> functions.ls:1 <|tool_call_argument_begin|>{}"
                      "<|tool_call_end|><|tool_calls_section_end|>"},
  };
  for (const auto& [syntax, written] : replies) {
    Pieces pieces{call("edit"), arguments(value), call("ls"), arguments("{}")};
    expect_reply(written, {.calls = syntax}, pieces, Reason::tool_calls);
    if (written.starts_with('{')) continue;
    pieces.insert(pieces.begin(), text("On it."));
    expect_reply("On it.\n" + written, {.calls = syntax}, pieces, Reason::tool_calls);
  }
}

TEST(GlmCalls, ValuesAreTypedByTheSchemaAndKeepAllTheirWhitespace) {
  expect_reply(
      "On it.\n<tool_call>edit\n<arg_key>old</arg_key>\n<arg_value>\n7</arg_value> x\n</arg_value>\n"
      "<arg_key>k</arg_key><arg_value>7</arg_value></tool_call><tool_call>ls</tool_call>",
      {.calls = "glm45"},
      {text("On it."), call("edit"), arguments(R"({"old": "\n7</arg_value> x\n", "k": 7})"), call("ls"),
       arguments("{}")},
      Reason::tool_calls);
}

// As the model card of GLM-4-0414 reads a reply: it splits it at <|assistant|>, and each part is a call or text.
TEST(Glm4Calls, AMessageWhoseFirstLineNamesAToolIsACall) {
  const Setting glm{.calls = "glm4"};
  const std::string value = R"({"old": "} <|assistant|>"})";
  const Pieces calls{call("edit"), arguments(value), call("ls"), arguments("{ }")};
  expect_reply("edit\n" + value + "<|assistant|>ls \n{ }\n", glm, calls, Reason::tool_calls);
  expect_reply("On it.\n<|assistant|>ls\n{}<|assistant|>\nDone.", glm,
               {text("On it."), call("ls"), arguments("{}"), text("\nDone.")}, Reason::tool_calls);
  expect_reply("Hmm.</think>\nls\n{}", {.calls = "glm4", .thinking = true},
               {reasoning("Hmm."), call("ls"), arguments("{}")}, Reason::tool_calls);
  expect_reply("One.<|assistant|>\nTwo.", glm, {text("One.\nTwo.")}, Reason::stop);
  EXPECT_EQ(streamed("edit\n{\"ol", glm), (Pieces{call("edit"), arguments("{\"ol")}));
}

TEST(Glm4Calls, TextThatStartsWithAToolsNameStaysText) {
  for (const char* written : {"ls", "l", "ls\n", "ls\n{", "ls lists files.", "ls\nlists files.", "lsof\n{}", "ls {}",
                              "ls\n{a, b} expands", "cat\n{}", "Try:\nls\n{}", "édit\n{}", "<b>ls\n{}", "{}"}) {
    expect_reply(written, {.calls = "glm4"}, {text(written)}, Reason::stop);
  }
  for (const char* written : {"H", "lsb", "ls l", "edit\nt"})
    EXPECT_EQ(streamed(written, {.calls = "glm4"}), Pieces{text(written)});
}

TEST(LiteralCalls, PythonsLiteralsBecomeJson) {
  const std::string written = R"py(edit(old='it\'s "\x41\d\n', pos={'x': (1, -2.5e3,), "y": """a"b
"""}, flag=True, k=None))py";
  const Piece json =
      arguments(R"({"old": "it's \"\u0041\\d\n", "pos": {"x": [1, -2.5e3], "y": "a\"b\n"}, "flag": true, "k": null})");
  const Pieces calls{call("edit"), json, call("ls"), arguments("{}")};
  expect_reply("[" + written + ", ls()]", {.calls = "pythonic"}, calls, Reason::tool_calls);
  expect_reply("<function_calls>" + written + "\nls()</function_calls>", {.calls = "olmo3"}, calls, Reason::tool_calls);
  for (const char* answer : {"[1, 2]", "[print(x)]", "[a link](ls)", "ls()"}) {
    expect_reply(answer, {.calls = "pythonic"}, {text(answer)}, Reason::stop);
  }
}

TEST(LiteralCalls, GemmasStringsHaveNoEscapes) {
  expect_reply(R"(<|channel>thought
Hmm.<channel|><|tool_call>call:edit{old:<|"|>a\n"},<|"|>,pos:{x:[true,null]}}<tool_call|>)",
               {.calls = "gemma4", .reasoning = "gemma4"},
               {reasoning("Hmm."), call("edit"), arguments(R"({"old": "a\\n\"},", "pos": {"x": [true, null]}})")},
               Reason::tool_calls);
}

TEST(Harmony, ChannelsAndRecipientsSortTheMessages) {
  const Setting harmony{.calls = "openai", .reasoning = "openai_gptoss"};
  const std::string next = "<|end|><|start|>assistant", thought = "<|channel|>analysis<|message|>Hmm." + next;
  expect_reply(thought + thought + "<|channel|>final<|message|>Phi ends with <|end|>.<|end|>", harmony,
               {reasoning("Hmm.\nHmm."), text("Phi ends with <|end|>.")}, Reason::stop);
  for (const char* header : {"<|channel|>commentary to=functions.ls <|constrain|>json",
                             " to=functions.ls<|channel|>commentary json", "<|channel|>analysis to=ls code"}) {
    expect_reply(sluice::format("{}<|channel|>commentary<|message|>On it.{}{}<|message|>{}", thought, next, header,
                                R"({"a": 1})"),
                 harmony, {reasoning("Hmm."), text("On it."), call("ls"), arguments(R"({"a": 1})")},
                 Reason::tool_calls);
  }
  expect_reply("<|channel|>analysis to=browser.search<|message|>{}", harmony, {reasoning("{}")}, Reason::stop);
  expect_reply("No format.", harmony, {text("No format.")}, Reason::stop);
  expect_reply(thought + "<|channel|>fin", harmony, {reasoning("Hmm.")}, Reason::stop);
  EXPECT_EQ(streamed("<|channel|>final<|message|>Hel", harmony), Pieces{text("Hel")});
}

TEST(Reasoning, TheTagsAroundAnAnswerAreDropped) {
  expect_reply("<think>Hmm.</think><response>Yes.</response>", {.reasoning = "granite"},
               {reasoning("Hmm."), text("Yes.")}, Reason::stop);
  expect_reply("<response>XML</response>", {.reasoning = "granite"}, {text("<response>XML</response>")}, Reason::stop);
  expect_reply("<|START_RESPONSE|>1 <<|END_RESPONSE|>", {.reasoning = "cohere_command3"}, {text("1 <")}, Reason::stop);
}

TEST(JsonCalls, AnAnswerInJsonIsNoCall) {
  for (const char* syntax : {"hermes", "llama3_json", "mistral", "kimi_k2"}) {
    for (const char* written : {R"({"name": "ls", "age": 41})", R"({"name": "ls"})", "{}", "{ braces }", "[1, 2]",
                                R"({"name": "other", "arguments": {}})", R"(Say {"name": "ls", "parameters": {}})"}) {
      expect_reply(written, {.calls = syntax}, {text(written)}, Reason::stop);
    }
    EXPECT_EQ(streamed(R"({"age": 4)", {.calls = syntax}), Pieces{text(R"({"age": 4)")});
  }
}

TEST(Reasoning, ThePromptDecidesWhereTheReplyStarts) {
  expect_reply("Hi.", {}, {text("Hi.")}, Reason::stop);
  expect_reply(" a </think> b", {}, {text(" a </think> b")}, Reason::stop);
  expect_reply("<thi", {}, {text("<thi")}, Reason::stop);
  expect_reply("Hm.\n\nYes.\n</think>\n\n  Hi.", {.thinking = true}, {reasoning("Hm.\n\nYes."), text("  Hi.")},
               Reason::stop);
  for (const bool thinking : {false, true}) {
    expect_reply("\n<think>\nHm.\n</think>\n\nHi.", {.thinking = thinking}, {reasoning("Hm."), text("Hi.")},
                 Reason::stop);
    expect_reply("<think>\n\n</think>\n\nHi.", {.thinking = thinking}, {text("Hi.")}, Reason::stop);
  }
  expect_reply("Hm </th", {.thinking = true, .out_of_tokens = true}, {reasoning("Hm </th")}, Reason::length);
  expect_reply("[THINK]Hm.[/THINK]Hi.", {.reasoning = "mistral"}, {reasoning("Hm."), text("Hi.")}, Reason::stop);
  expect_reply("Hm.</think>Hi.", {.thinking = true, .options = {.include_reasoning = false}}, {text("Hi.")},
               Reason::stop);
}

TEST(Reasoning, CallsThatEndItAreCalls) {
  const Pieces pieces{reasoning("Need the list."), call("ls"), arguments("{}")};
  for (const char* ending : {"</think>", "\n</think>\n\n", ""}) {
    expect_reply("Need the list.\n" + xml_call("ls") + ending, {.thinking = true}, pieces, Reason::tool_calls);
    expect_reply(std::string("Need the list.\n<tool_call>{\"name\": \"ls\"}</tool_call>") + ending,
                 {.calls = "hermes", .thinking = true}, pieces, Reason::tool_calls);
  }
  expect_reply("A <tool_call> tag.\n" + xml_call("ls"), {.thinking = true},
               {reasoning("A <tool_call> tag."), call("ls"), arguments("{}")}, Reason::tool_calls);
}

TEST(Reasoning, OtherCallsInItAreThoughts) {
  const std::string ls = xml_call("ls");
  for (const std::string& thought : {std::string("I could write <tool_call> now."), ls + " No.", xml_call("undeclared"),
                                     std::string("<tool_call>\n<function=edit>\n<parameter=old>\na")}) {
    expect_reply(thought + "</think>", {.thinking = true}, {reasoning(thought)}, Reason::stop);
  }
  expect_reply(ls + "</think>" + ls, {.thinking = true}, {reasoning(ls), call("ls"), arguments("{}")},
               Reason::tool_calls);
  EXPECT_EQ(streamed("A <tool_call> tag", {.thinking = true}), Pieces{reasoning("A <tool_call> tag")});
}

TEST(ReplyParser, LongRunsThatItMustHoldAreReadInTheEnd) {
  const std::string lines(3000, '\n'), digits(3000, '7');
  expect_reply(lines + "<think>Hmm.</think>" + lines + "Yes.", {}, {reasoning("Hmm."), text("Yes.")}, Reason::stop);
  expect_reply(lines, {}, {text(lines)}, Reason::stop);
  expect_reply("[ls(" + digits + "=1)]", {.calls = "pythonic"}, {call("ls"), arguments("{\"" + digits + "\": 1}")},
               Reason::tool_calls);
}

TEST(Stops, ApplyToTheAnswerAlone) {
  const Reply reply =
      parse("Q: asks for a sum.</think>\n\n7\nQ: next", {.thinking = true, .options = {.stop = {"Q:"}}});
  EXPECT_EQ(reply.pieces, (Pieces{reasoning("Q: asks for a sum."), text("7\n")}));
  EXPECT_EQ(std::get<std::string>(reply.finish.matched), "Q:");
  expect_reply("Hm.\n</think>\n\n7\n\n8", {.thinking = true, .options = {.stop = {"\n\n"}}},
               {reasoning("Hm."), text("7")}, Reason::stop);
}

TEST(Stops, HoldBackWholeCharacters) {
  const Setting setting{.options = {.stop = {"終了"}}};
  expect_reply("é🌍é終了x", setting, {text("é🌍é")}, Reason::stop);
  expect_reply("終点終", setting, {text("終点終")}, Reason::stop);
  EXPECT_EQ(streamed("é🌍é終", setting), Pieces{text("é🌍é")});
}

TEST(Stops, CutWhereTheFirstOneEnds) {
  std::mt19937 random(1);
  const auto word = [&](size_t size) {
    std::string letters;
    while (letters.size() < size) letters += "abc"[random() % 3];
    return letters;
  };
  for (int round = 0; round < 300; ++round) {
    const GenerationOptions options{.stop = {word(4), word(2 + round % 4)}, .include_stop = round % 2 == 0};
    const std::string written = word(20);
    std::string expected;
    for (const char letter : written) {
      expected += letter;
      const auto stop = std::ranges::find_if(options.stop, [&](const auto& s) { return expected.ends_with(s); });
      if (stop == options.stop.end()) continue;
      if (!options.include_stop) expected.resize(expected.size() - stop->size());
      break;
    }
    EXPECT_EQ(Event{.pieces = parse(written, {.options = options}).pieces}.joined(Piece::Kind::text), expected);
  }
}

TEST(ReplyParser, AnyJumbleOfMarkupParsesTheSameHoweverItArrives) {
  const Markers common{"<think>", "</think>", "\n", " ", "é", "ls", "STOP", "<", "<tool_call>", "</tool_call>"};
  const Markers xml{"<function=edit>", "<function=",   ">",           "<parameter=old>",
                    "<parameter=zip>", "</parameter>", "</function>", "None"};
  const Markers json{"{",
                     "}",
                     "[",
                     "]",
                     ",",
                     ";",
                     ":",
                     "\"",
                     "\\",
                     "{\"name\":\"ls\",",
                     "\"arguments\":{",
                     "[TOOL_CALLS]",
                     "[ARGS]",
                     "<|python_tag|>",
                     "<|tool_call_begin|>",
                     "<|tool_call_argument_begin|>",
                     "<|tool_call_end|>"};
  const Markers glm{"<tool_call>edit", "<arg_key>", "old", "</arg_key>", "<arg_value>", "</arg_value>"};
  const Markers named{"<|assistant|>", "<|assistant|>ls\n{", "edit", "\n", "{", "}", "\""};
  const Markers literals{
      "[ls(", "<function_calls>", "<|tool_call>call:ls{", "(", ")", "]", "}", ",", "a=", "'", "\"", "\\", "\\x",
      "4",    R"(<|"|>)"};
  const Markers harmony{"<|channel|>",      "analysis", "final", "<|message|>", "<|end|>", "<|start|>",
                        " to=functions.ls", "{",        "}"};
  const std::vector<std::pair<std::string_view, const Markers*>> syntaxes{
      {"qwen3_xml", &xml},  {"qwen3_xml", &xml},   {"hermes", &json},    {"llama3_json", &json},
      {"mistral", &json},   {"kimi_k2", &json},    {"glm45", &glm},      {"pythonic", &literals},
      {"olmo3", &literals}, {"gemma4", &literals}, {"openai", &harmony}, {"glm4", &named}};
  std::mt19937 random(2);
  for (size_t round = 0; round < 3300 && !HasFailure(); ++round) {
    const auto& [syntax, own] = syntaxes[round % syntaxes.size()];
    const Setting setting{.calls = syntax,
                          .reasoning = syntax == "openai" ? "openai_gptoss" : "qwen3",
                          .thinking = random() % 3 == 0,
                          .options = {.stop = {"STOP STOP"}}};
    std::string written;
    for (int i = 0; i < 14; ++i) {
      const Markers& parts = random() % 3 == 0 ? common : *own;
      written += parts[random() % parts.size()];
    }
    Piece::Kind last = Piece::Kind::text;
    for (const Piece& piece : parse(written, setting).pieces) {
      EXPECT_TRUE(piece.kind != Piece::Kind::arguments || last == Piece::Kind::call) << written;
      last = piece.kind;
    }
  }
}

}  // namespace
}  // namespace sluice::chat
