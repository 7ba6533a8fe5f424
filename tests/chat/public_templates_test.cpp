// A template shows how its model writes a call, so the parser chosen for it must read back the calls that it renders.
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/file.h"
#include "base/json.h"
#include "chat/chat_template.h"
#include "chat/reply_parser.h"
#include "printing.h"
#include "support/failure.h"

namespace sluice::chat {
namespace {

constexpr const char* kSchema = R"({"type": "object", "required": ["path"], "properties": {
    "path": {"type": "string", "description": "Where."}, "depth": {"type": "integer", "description": "How deep."}}})";
const std::string kArguments = R"({"depth":2,"path":"10115"})";

const std::filesystem::path kFolder = "build/outside/llama.cpp-files";

ChatTemplate template_of(const std::string& source, std::string_view parser = "") {
  return ChatTemplate({.source = source,
                       .variables = R"({"bos_token": "", "eos_token": ""})",
                       .tool_call_parser = std::string(parser)});
}

// A call in an assistant's turn as `source` renders it, read back.
std::vector<std::string> round_trip(const std::string& source, const CallSyntax& syntax) {
  const ChatTemplate chat = template_of(source, syntax.names.front());
  Conversation conversation{.messages = {{Role::user, "List it."}}, .tools = {{"ls", "Lists.", kSchema}}};
  const ChatTemplate::Rendering prompt = chat.render(conversation);
  conversation.messages.push_back({.role = Role::assistant, .calls = {{"1", "ls", kArguments}}});
  conversation.ending = Ending::closed;
  const std::string whole = chat.render(conversation).text;

  const auto shared = static_cast<size_t>(std::ranges::mismatch(whole, prompt.text).in1 - whole.begin());
  const size_t start = syntax.one_a_turn ? shared : whole.find_last_of(">]\n", shared - 1) + 1;
  ReplyFormat format = prompt.format;
  if (!syntax.one_a_turn) format.reasoning = nullptr;
  format.one_call = true;  // some templates end with instructions that show a call
  const GenerationOptions options;
  Pieces pieces;
  ReplyParser(format, options).push(whole.substr(start), false, pieces);
  std::vector<std::string> read;
  for (const Piece& piece : pieces) {
    if (piece.kind == Piece::Kind::call) read.push_back(piece.text);
    if (piece.kind == Piece::Kind::arguments) read.push_back(to_text(parse_json(piece.text, "the arguments")));
  }
  return read;
}

class PublicTemplates : public ::testing::Test {
  void SetUp() override {
    if (!exists(kFolder)) GTEST_SKIP() << kFolder << " is missing. The Python tests of tests/text fetch it.";
  }
};

std::string source_of(const std::string& name) { return read_text(kFolder / (name + ".jinja")); }

TEST_F(PublicTemplates, CallsAreReadBackWhereverAParserIsChosen) {
  std::map<std::string, std::string_view> chosen;
  for (const auto& entry : std::filesystem::directory_iterator(kFolder)) {
    const std::filesystem::path& file = entry.path();
    // These fail in transformers too: they change a list in place, or need what only llama.cpp gives them.
    const auto is_named = [&](const char* start) { return file.stem().string().starts_with(start); };
    if (file.extension() != ".jinja" || is_named("Kimi-K2-") || is_named("fireworks-") || is_named("llama-cpp-"))
      continue;
    const std::string source = read_text(file);
    const CallSyntax* syntax = choose_call_syntax("", source);
    if (!syntax) continue;
    chosen[file.stem()] = syntax->names.front();
    SCOPED_TRACE(file);
    EXPECT_NO_THROW(EXPECT_THAT(round_trip(source, *syntax), ::testing::ElementsAre("ls", kArguments)));
  }
  EXPECT_EQ(chosen["Qwen3.5-4B"], "qwen3_xml");
  EXPECT_EQ(chosen["Qwen3-Coder"], "qwen3_xml");
  EXPECT_EQ(chosen["Qwen-Qwen3-0.6B"], "hermes");
  EXPECT_EQ(chosen["Qwen-Qwen2.5-7B-Instruct"], "hermes");
  EXPECT_EQ(chosen["NousResearch-Hermes-3-Llama-3.1-8B-tool_use"], "hermes");
  EXPECT_EQ(chosen["ibm-granite-granite-4.0"], "hermes");
  EXPECT_EQ(chosen["meta-llama-Llama-3.3-70B-Instruct"], "llama3_json");
  EXPECT_EQ(chosen["mistralai-Mistral-Nemo-Instruct-2407"], "mistral");
  EXPECT_EQ(chosen["Mistral-Small-3.2-24B-Instruct-2506"], "mistral");
  EXPECT_EQ(chosen["moonshotai-Kimi-K2"], "kimi_k2");
  EXPECT_EQ(chosen["openai-gpt-oss-120b"], "openai");
  EXPECT_EQ(chosen["google-gemma-4-31B-it"], "gemma4");
  EXPECT_EQ(chosen["GLM-4.6"], "glm45");
  EXPECT_EQ(chosen["GLM-4.7-Flash"], "glm47");
  EXPECT_EQ(chosen["deepseek-ai-DeepSeek-R1-Distill-Llama-8B"], "deepseek_v3");
  EXPECT_EQ(chosen["deepseek-ai-DeepSeek-V3.1"], "deepseek_v31");
  EXPECT_EQ(chosen["CohereForAI-c4ai-command-r-plus-tool_use"], "command_r");
  EXPECT_EQ(chosen["CohereForAI-c4ai-command-r7b-12-2024-tool_use"], "cohere_command3");
  EXPECT_EQ(chosen["ibm-granite-granite-3.3-2B-Instruct"], "granite");
  EXPECT_EQ(chosen["NVIDIA-Nemotron-Nano-v2"], "nemotron_json");
  EXPECT_EQ(chosen["NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"], "qwen3_xml");
}

TEST_F(PublicTemplates, ReasoningIsReadBackFromATurnWithCalls) {
  for (const char* name : {"openai-gpt-oss-120b", "google-gemma-4-31B-it", "GLM-4.6", "GLM-4.7-Flash", "Cohere2MoE",
                           "CohereForAI-c4ai-command-r7b-12-2024-tool_use", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"}) {
    const ChatTemplate chat = template_of(source_of(name));
    Conversation conversation{.messages = {{Role::user, "List it."}},
                              .tools = {{"ls", "Lists.", kSchema}},
                              .template_arguments = R"({"enable_thinking": true})"};
    const ChatTemplate::Rendering prompt = chat.render(conversation);
    conversation.messages.push_back({.role = Role::assistant, .reasoning = "Hmm.", .calls = {{"1", "ls", kArguments}}});
    conversation.ending = Ending::closed;
    const std::string whole = chat.render(conversation).text;
    ASSERT_THAT(whole, ::testing::StartsWith(prompt.text)) << name;
    const GenerationOptions options;
    Event reply;
    ReplyParser(prompt.format, options).push(whole.substr(prompt.text.size()), false, reply.pieces);
    EXPECT_EQ(reply.joined(Piece::Kind::reasoning), "Hmm.") << name;
    EXPECT_EQ(reply.joined(Piece::Kind::call), "ls") << name;
  }
}

TEST_F(PublicTemplates, GptOssSeesEveryCallBeforeItsResult) {
  const Conversation conversation{.messages = {{Role::user, "Go."},
                                               {.role = Role::assistant,
                                                .content = "On it.",
                                                .reasoning = "Hmm.",
                                                .calls = {{"1", "ls", "{}"}, {"2", "pwd", "{}"}}},
                                               {.role = Role::tool, .content = "/home", .call_id = "2"},
                                               {.role = Role::tool, .content = "a.txt", .call_id = "1"}}};
  EXPECT_THAT(template_of(source_of("openai-gpt-oss-120b")).render(conversation).text,
              ::testing::ContainsRegex("Hmm.\nOn it.*to=functions.ls.*functions.ls to=assistant.*a.txt.*"
                                       "to=functions.pwd.*functions.pwd to=assistant.*/home"));
}

TEST_F(PublicTemplates, ToolsThatTheModelWouldNotSeeAreRefused) {
  const Conversation conversation{.messages = {{Role::user, "List it."}}, .tools = {{"ls", "Lists.", kSchema}}};
  EXPECT_THAT([&] { template_of(source_of("deepseek-ai-DeepSeek-V3.1")).render(conversation); },
              test::fails_with("does not show them"));
}

}  // namespace
}  // namespace sluice::chat
