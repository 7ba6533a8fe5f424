// A template shows how its model writes a call, so the parser chosen for it must read back the calls that it renders.
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/file.h"
#include "chat/call_parser.h"
#include "chat/chat_template.h"
#include "printing.h"

namespace sluice::chat {
namespace {

constexpr const char* kSchema = R"({"type": "object", "required": ["path"], "properties": {
    "path": {"type": "string", "description": "Where."}, "depth": {"type": "integer", "description": "How deep."}}})";
const std::string kArguments = R"({"path": "10115", "depth": 2})";

// The calls in an assistant's turn as `source` renders it.
Pieces round_trip(const std::string& source) {
  const ChatTemplate chat({.source = source, .variables = R"({"bos_token": "", "eos_token": ""})"});
  Conversation conversation{.messages = {{Role::user, "List it."}}, .tools = {{"ls", "Lists.", kSchema}}};
  const ChatTemplate::Rendering prompt = chat.render(conversation);
  conversation.messages.push_back({.role = Role::assistant, .calls = {{"1", "ls", kArguments}}});
  conversation.ending = Ending::closed;
  const std::string whole = chat.render(conversation).text;

  const auto shared = static_cast<size_t>(std::ranges::mismatch(whole, prompt.text).in1 - whole.begin());
  const size_t start = whole.find_last_of(">]\n", shared - 1) + 1;
  Pieces pieces = CallParser::create(prompt.format)->push(whole.substr(start));
  std::erase_if(pieces, [](const Piece& piece) { return piece.kind == Piece::Kind::text; });
  return pieces;
}

TEST(PublicTemplates, CallsAreReadBackWhereverAParserIsChosen) {
  const std::filesystem::path folder = "build/outside/llama.cpp-files";
  if (!exists(folder)) GTEST_SKIP() << folder << " is missing. The Python tests of tests/text fetch it.";
  std::map<std::string, std::string_view> chosen;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::filesystem::path& file = entry.path();
    // These two variants change a list in place, which transformers forbids too.
    if (file.extension() != ".jinja" || file.stem().string().starts_with("Kimi-K2-")) continue;
    const std::string source = read_text(file);
    const CallSyntax* syntax = choose_call_syntax("", source);
    if (!syntax) continue;
    chosen[file.stem()] = syntax->names.front();
    SCOPED_TRACE(file);
    EXPECT_NO_THROW(
        EXPECT_EQ(round_trip(source), (Pieces{{Piece::Kind::call, "ls"}, {Piece::Kind::arguments, kArguments}})));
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
}

}  // namespace
}  // namespace sluice::chat
