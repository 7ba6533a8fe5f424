#include "chat/text_model.h"

#include <gmock/gmock.h>

#include "chat/choice_decoder.h"
#include "support/checkpoints.h"
#include "support/failure.h"
#include "support/scratch_folder.h"

namespace sluice::chat {
namespace {

using test::fails_with;
using ::testing::EndsWith;

const std::filesystem::path kQwen = test::bundled_checkpoint("qwen3_5-moe-nvfp4");
constexpr Token kEndOfTurn = 2017;
const Conversation kHello{.messages = {{Role::user, "Hi"}}};

const TextModel& qwen() {
  static const TextModel model(kQwen);
  return model;
}

std::string render(const TextModel& model, const Conversation& conversation) {
  return model.tokenizer().decode(model.prompt(conversation).tokens, false);
}

// Holds a tokenizer and nothing else.
struct BareFolder : test::ScratchFolder {
  BareFolder() { std::filesystem::copy(kQwen / "tokenizer.json", path()); }
};

TEST(TextModel, TakesSamplingDefaultsFromTheGenerationConfig) {
  EXPECT_EQ(qwen().defaults().sampling.top_k, 20);
  EXPECT_EQ(qwen().defaults().sampling.top_p, 0.95F);
  EXPECT_EQ(qwen().eos_token(), kEndOfTurn);

  const auto defaults = [](TextOptions options) {
    options.skip_tokenizer_init = true;
    return TextModel(kQwen, options).defaults();
  };
  EXPECT_EQ(defaults({.generation_config = "vllm"}).sampling.top_k, 0);
  const GenerationDefaults changed = defaults({.override_generation_config = R"({"top_k": -1, "max_new_tokens": 9})"});
  EXPECT_EQ(changed.sampling.top_k, 0);
  EXPECT_EQ(changed.sampling.top_p, 0.95F);
  EXPECT_EQ(changed.max_tokens, 9);
  EXPECT_THAT([&] { defaults({.override_generation_config = R"({"top_p": "high"})"}); }, fails_with("top_p"));
  EXPECT_THAT([&] { defaults({.override_generation_config = R"({"num_beams": 2})"}); }, fails_with("num_beams"));
}

TEST(TextModel, NamesTheRemedyForWhatIsMissing) {
  const test::ScratchFolder empty;
  EXPECT_THAT([&] { TextModel{empty.path()}; }, fails_with("tokenizer.json", "--skip-tokenizer-init"));
  EXPECT_THAT([&] { TextModel(empty.path(), {.skip_tokenizer_init = true}).prompt("Hi"); }, fails_with("token ids"));
  EXPECT_THAT([&] { TextModel(BareFolder().path()).prompt(kHello); }, fails_with("--chat-template"));
  EXPECT_THAT([&] { TextModel(kQwen, {.chat_template = "{% if %}"}); }, fails_with("chat template"));
  EXPECT_THAT([&] { TextModel(kQwen, {.chat_template = "missing.jinja"}); }, fails_with("missing.jinja"));
  EXPECT_THAT([&] { TextModel(kQwen, {.chat_template = empty.write("a.jinja", "")}); }, fails_with("empty file"));
  EXPECT_THAT([&] { TextModel(kQwen, {.tool_call_parser = "other"}); }, fails_with("--tool-call-parser", "hermes"));
}

TEST(TextModel, FindsTheTemplateAndItsTokensWhereTransformersDoes) {
  const BareFolder folder;
  folder.write("special_tokens_map.json", R"({"bos_token": {"content": "B"}, "eos_token": "old"})");
  folder.write("tokenizer_config.json",
               "\xEF\xBB\xBF"
               R"({"eos_token": "E", "unk_token": null, "chat_template": [
      {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
      {"name": "default", "template": "{{ bos_token }}{{ eos_token }} {{ unk_token is defined }} {{ tools }}"}]})");
  const TextModel listed(folder.path());
  EXPECT_EQ(render(listed, kHello), "BE False None");
  EXPECT_EQ(render(listed, {.messages = kHello.messages, .tools = {{"ls"}}, .tool_choice = {ToolUse::none}}), "ls");
  EXPECT_THAT([&] { listed.prompt({.messages = kHello.messages, .tools = {{"ls"}}}); },
              fails_with("--tool-call-parser"));

  folder.write("chat_template.jinja", "file");
  EXPECT_EQ(render(TextModel(folder.path()), kHello), "file");
  const auto other = folder.write("other.jinja", "other");
  EXPECT_EQ(render(TextModel(folder.path(), {.chat_template = other}), kHello), "other");
}

TEST(ChatTemplate, ArgumentsOverrideDefaultsButNotTheConversation) {
  const TextModel model(kQwen, {.chat_template = "{{ a }}{{ b }}", .default_chat_template_kwargs = R"({"a":1,"b":2})"});
  EXPECT_EQ(render(model, {.messages = kHello.messages, .template_arguments = R"({"b": 3})"}), "13");
  for (const std::string key : {"messages", "chat_template", "add_generation_prompt"}) {
    const Conversation conversation{.messages = kHello.messages, .template_arguments = "{\"" + key + "\": 1}"};
    EXPECT_THAT([&] { model.prompt(conversation); }, fails_with(key));
  }
}

TEST(ChatTemplate, KeepsEverySystemMessageNearItsPlace) {
  const Conversation conversation{.messages = {{Role::system, "S1"},
                                               {Role::system, "S2"},
                                               {Role::user, "U1"},
                                               {Role::assistant, "A"},
                                               {Role::system, "S3"},
                                               {Role::user, "U2"}},
                                  .ending = Ending::closed};
  EXPECT_EQ(render(qwen(), conversation),
            "<|im_start|>system\nS1\n\nS2<|im_end|>\n<|im_start|>user\nU1<|im_end|>\n"
            "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nS3\n\nU2<|im_end|>\n");

  const auto with_loop = [&](const std::string& loop) {
    return render(TextModel(kQwen, {.chat_template = loop + "[{{ m.role[0] }} {{ m.content }}]{% endfor %}"}),
                  conversation);
  };
  EXPECT_EQ(with_loop("{% for m in messages %}"), "[s S1\n\nS2][u U1][a A][s S3][u U2]");
  EXPECT_EQ(with_loop("{% for m in messages if m.role != 'system' %}"), "[u S1\n\nS2\n\nU1][a A][u S3\n\nU2]");
}

TEST(ChatTemplate, TheRenderedPromptDecidesWhetherTheReplyStartsInReasoning) {
  const auto starts = [](const Conversation& chat) { return qwen().prompt(chat).format->starts_in_reasoning; };
  EXPECT_TRUE(starts(kHello));
  EXPECT_FALSE(starts({.messages = {{Role::user, "<think>"}}, .template_arguments = R"({"enable_thinking": false})"}));

  const Conversation open{.messages = {{Role::user, "Hi"}, {Role::assistant, "Well, "}}, .ending = Ending::open_turn};
  EXPECT_THAT(render(qwen(), open), EndsWith("</think>\n\nWell,"));
  EXPECT_FALSE(starts(open));
}

TEST(ChatTemplate, CallsGetTheIdsThatTheModelKnows) {
  const Conversation conversation{
      .messages = {{.role = Role::assistant, .calls = {{"x", "ls", "{}"}, {"y", "cat", "{}"}}},
                   {.role = Role::tool, .call_id = "y"}}};
  const auto ids = [&](const char* parser) {
    const char* source = "{{ messages[0].tool_calls[1].id }} {{ messages[1].tool_call_id }}";
    return render(TextModel(kQwen, {.chat_template = source, .tool_call_parser = parser}), conversation);
  };
  EXPECT_EQ(ids("hermes"), "y y");
  EXPECT_EQ(ids("mistral"), "call00001 call00001");
  EXPECT_EQ(ids("kimi_k2"), "functions.cat:1 functions.cat:1");
}

// The messages are those of GLM-4-0414's model card. Like its template, this one drops any other role.
TEST(ChatTemplate, Glm4GetsCallsAsMetadataAndResultsAsObservations) {
  const TextModel model(kQwen, {.chat_template = "{{ tools[0].function.name if tools }}{% for m in messages %}"
                                                 "{% if m.role == 'observation' %}<|observation|>{% elif m.role != "
                                                 "'tool' %}<|{{ m.role }}|>{{ m.metadata }}{% else %}{% continue %}"
                                                 "{% endif %}:{{ m.content }}{% endfor %}"});
  const Conversation conversation{
      .messages = {{.role = Role::assistant,
                    .content = "On it.",
                    .calls = {{"x", "ls", R"({"a": 1})"}, {"y", "cat", "{}"}}},
                   {.role = Role::tool, .content = "Y", .call_id = "y"},
                   {.role = Role::tool, .content = "X", .call_id = "x"},
                   {.role = Role::assistant, .content = "\n", .calls = {{"z", "ls", "{}"}}}},
      .tools = {{"ls"}}};
  EXPECT_EQ(model.prompt(conversation).format->calls, choose_call_syntax("glm4", ""));
  EXPECT_EQ(render(model, conversation), R"(ls<|assistant|>:On it.<|assistant|>ls:{"a": 1}<|assistant|>cat:{})"
                                         "<|observation|>:X<|observation|>:Y<|assistant|>ls:{}");
}

Event decode(std::string_view written, std::optional<FinishReason> finish, const GenerationOptions& options,
             const ReplyFormat& format = {}) {
  Update update{.finish = finish};
  for (const Token token : qwen().prompt(written).tokens) update.tokens.push_back({.token = token});
  return ChoiceDecoder(&qwen().tokenizer(), format, options).push(update);
}

TEST(ChoiceDecoder, DropsTheTokensAfterAStopString) {
  const Event event = decode("1;2 3", FinishReason::length, {.stop = {";"}});
  EXPECT_EQ(event.joined(Piece::Kind::text), "1");
  EXPECT_EQ(event.tokens.size(), 2);
  EXPECT_EQ(event.finish->reason, Finish::Reason::stop);
  EXPECT_EQ(decode("1;2;3", {}, {.min_tokens = 2, .stop = {";"}}).joined(Piece::Kind::text), "1;2");
}

TEST(ChoiceDecoder, AStopTokenCountsButIsNotText) {
  const Token three = *qwen().tokenizer().find("3");
  const Event event = decode("123", FinishReason::stop, {.stop_tokens = {three}});
  EXPECT_EQ(event.joined(Piece::Kind::text), "12");
  EXPECT_EQ(event.tokens.size(), 3);
  EXPECT_EQ(std::get<Token>(event.finish->matched), three);
  EXPECT_EQ(decode("123", FinishReason::stop, {.include_stop = true}).joined(Piece::Kind::text), "123");
}

TEST(ChoiceDecoder, SkipsSpecialTokensUnlessTheyAreMarkup) {
  const std::string written = "<|box_start|>a<|box_end|>b";
  EXPECT_EQ(decode(written, {}, {}).joined(Piece::Kind::text), "ab");
  EXPECT_EQ(decode(written, {}, {.skip_special_tokens = false}).joined(Piece::Kind::text), written);
  const ReasoningSyntax boxes{.open = "<|box_start|>", .close = "<|box_end|>"};
  EXPECT_EQ(decode(written, {}, {}, {.reasoning = &boxes}).joined(Piece::Kind::reasoning), "a");
}

}  // namespace
}  // namespace sluice::chat
