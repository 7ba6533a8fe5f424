// A walk picks any token that a mask allows, as the worst of models would, and the parsers read what it wrote.
#include "chat/constraints.h"

#include <gmock/gmock.h>

#include <random>
#include <semaphore>

#include "base/error.h"
#include "base/format.h"
#include "base/json.h"
#include "chat/choice_decoder.h"
#include "chat/grammars.h"
#include "printing.h"
#include "support/checkpoints.h"

namespace sluice::chat {
namespace {

using Kind = Piece::Kind;
using Mask = std::vector<uint32_t>;
using ::testing::AnyOf;
using ::testing::MatchesRegex;

constexpr int kVocabSize = 2176 - 5;  // more than the tokenizer has, and no multiple of 32
constexpr Token kEnd = 2017;

const TextModel& text() {
  static const TextModel model(test::bundled_checkpoint("qwen3_5-moe-nvfp4"));
  return model;
}

std::vector<Token> encode(std::string_view words) { return text().tokenizer().encode(words, false); }

Mask mask_of(Constraint& constraint) {
  Mask mask((kVocabSize + 31) / 32, 0x55555555);
  if (!constraint.fill(mask)) allow_all(mask, kVocabSize);
  return mask;
}

std::vector<Token> allowed_by(Constraint& constraint) {
  const Mask mask = mask_of(constraint);
  std::vector<Token> tokens;
  for (Token token = 0; token < 32 * std::ssize(mask); ++token) {
    if (mask[token / 32] >> (token % 32) & 1) tokens.push_back(token);
  }
  return tokens;
}

void compile(Grammars& grammars, const Prompt& prompt, GenerationOptions& options) {
  if (grammars.find(prompt, options)) return;
  std::binary_semaphore ended(0);
  const auto pending = grammars.compile(prompt, options, [&] { ended.release(); });
  ended.acquire();
  options.grammar = pending->grammar();
}

struct Case {
  std::unique_ptr<Constraint> constraint() {
    static Grammars grammars(text(), kVocabSize);
    compile(grammars, {.format = std::make_shared<ReplyFormat>(format)}, options);
    return make_constraint({text(), kVocabSize, {kEnd}}, format, options);
  }

  bool allows(std::string_view reply) {
    const auto rules = constraint();
    return std::ranges::all_of(encode(reply), [&](Token token) { return rules->accept(token); }) && rules->accept(kEnd);
  }

  Event walk(std::mt19937& dice) {
    const auto rules = constraint();
    Update update{.finish = FinishReason::stop};
    for (Token token = -1; token != kEnd && update.tokens.size() < 5000;) {
      const std::vector<Token> allowed = allowed_by(*rules);
      token = allowed.at(dice() % allowed.size());
      if (dice() % 2 == 0 && std::ranges::binary_search(allowed, kEnd)) token = kEnd;
      EXPECT_TRUE(rules->accept(token));
      update.tokens.push_back({token});
    }
    return ChoiceDecoder(&text().tokenizer(), format, options).push(std::move(update));
  }

  ReplyFormat format;
  GenerationOptions options;
};

const ReasoningSyntax* thinking() { return choose_reasoning_syntax("qwen3", ""); }
const OutputFormat kYesOrNo{OutputFormat::Kind::choice, R"(["yes", "no"])"};

const Tool kPaint{.name = "paint",
                  .parameters = R"({"type": "object", "properties": {
    "colour": {"enum": ["red", "green", null]}, "code": {"type": "string", "pattern": "^[a-f]{3}$"},
    "at": {"$ref": "#/$defs/point"}, "coats": {"type": "integer", "minimum": 1, "maximum": 3}},
  "required": ["colour", "code", "at"],
  "$defs": {"point": {"type": "array", "items": {"$ref": "#/$defs/bit"}, "maxItems": 2}, "bit": {"type": "boolean"}}})",
                  .strict = true};
const Tool kPing{.name = "ping", .strict = true};

class EverySyntax : public ::testing::TestWithParam<std::pair<const char*, const char*>> {
 protected:
  ReplyFormat format{.calls = choose_call_syntax(GetParam().first, GetParam().second), .tools = {kPaint, kPing}};
};

INSTANTIATE_TEST_SUITE_P(Calls, EverySyntax,
                         ::testing::Values(std::pair("qwen3_xml", ""), std::pair("hermes", ""),
                                           std::pair("llama3_json", ""), std::pair("mistral", ""),
                                           std::pair("mistral", "[TOOL_CALLS][ARGS]"), std::pair("kimi_k2", ""),
                                           std::pair("glm45", ""), std::pair("glm47", ""), std::pair("deepseek_v3", ""),
                                           std::pair("deepseek_v31", ""), std::pair("gemma4", ""),
                                           std::pair("cohere_command3", ""), std::pair("command_r", ""),
                                           std::pair("granite", ""), std::pair("nemotron_json", ""),
                                           std::pair("olmo3", ""), std::pair("pythonic", ""), std::pair("glm4", "")));

TEST_P(EverySyntax, AForcedAnswerIsNothingButValidCalls) {
  std::mt19937 dice(7);
  format.must_call = true;
  size_t most_pieces = 0;
  for (int round = 0; round < 24; ++round) {
    format.one_call = round < 4;
    const Event reply = Case{format}.walk(dice);
    ASSERT_EQ(reply.finish->reason, Finish::Reason::tool_calls) << ::testing::PrintToString(reply.pieces);
    most_pieces = std::max(most_pieces, reply.pieces.size());
    for (size_t i = 0; i < reply.pieces.size(); i += 2) {
      ASSERT_THAT(reply.pieces[i], AnyOf(Piece{Kind::call, "paint"}, Piece{Kind::call, "ping"}));
      EXPECT_THAT(
          to_text(parse_json(reply.pieces.at(i + 1).text, "arguments")),
          MatchesRegex(reply.pieces[i].text == "ping" ? R"(\{\})"
                                                      : R"re(\{"colour":("red"|"green"|null),"code":"[a-f]{3}",)re"
                                                        R"re("at":\[((true|false),?){0,2}\](,"coats":[123])?\})re"));
    }
  }
  EXPECT_GT(most_pieces, 2);
}

TEST_P(EverySyntax, StrictToolsLeaveTextFreeButNoOtherCall) {
  const CallSyntax::Frame& frame = format.calls->frame;
  const auto call = [&](std::string name) {
    if (format.calls->ids == CallSyntax::Ids::name_and_index) name += ":0";
    const std::string number = frame.before_number.empty() ? "" : std::string(frame.before_number) + "0";
    const bool braced = frame.before_key.empty() && format.calls->arguments != CallSyntax::Arguments::python;
    return sluice::format("{}{}{}{}{}{}{}{}", frame.start, number, frame.before_name, name, frame.after_name,
                          braced ? "{}" : "", frame.after_arguments, frame.end);
  };
  const bool named = format.calls->named_messages;
  Case strict{format};
  EXPECT_TRUE(strict.allows("No tool fits, as 1 < 2."));
  EXPECT_TRUE(strict.allows(call("ping")));
  EXPECT_TRUE(strict.allows("Let me see.\n\n" + std::string(named ? frame.between : "") + call("ping")));
  EXPECT_FALSE(strict.allows(call("paint")));
  EXPECT_EQ(strict.allows(call("pong")), named) << "a first line that names no tool is text";
  for (const std::string_view opener : format.calls->openers) {
    EXPECT_FALSE(strict.allows("Well " + std::string(opener) + "paint")) << opener;
  }
}

TEST_P(EverySyntax, AToolWhoseSchemaIsNotEnforcedStillGetsAnObject) {
  format.tools = {{.name = "any"}, kPing};
  std::mt19937 dice(5);
  Case loose{format, {.output = kYesOrNo}};
  for (int round = 0; round < 6; ++round) {
    const Event reply = loose.walk(dice);
    for (const Piece& piece : reply.pieces) {
      if (piece.kind == Kind::text) {
        EXPECT_THAT(piece.text, AnyOf("yes", "no"));
      }
      EXPECT_TRUE(piece.kind != Kind::arguments || piece.text.starts_with('{')) << piece;
    }
  }
}

TEST(Glm4Calls, UnderAGrammarNoOtherSpellingIsACall) {
  Case strict{{.calls = choose_call_syntax("glm4", ""), .tools = {kPaint}}};
  EXPECT_FALSE(strict.allows("\npaint\n{}"));
  const std::string loose = "paint \n{}";
  EXPECT_TRUE(strict.allows(loose));
  Pieces pieces;
  ReplyParser(strict.format, strict.options).push(loose, false, pieces);
  EXPECT_EQ(pieces, (Pieces{{Kind::text, loose}}));
}

TEST(PythonArguments, AnySubsetOfOptionalOnesHasCommasOnlyBetween) {
  const Tool tool{"f", {}, R"({"properties": {"a": {"const": 1}, "b": {"const": 2}, "c": {"const": 3}}})", true};
  Case python{{.calls = choose_call_syntax("pythonic", ""), .tools = {tool}}};
  for (const char* call : {"[f()]", "[f(b=2)]", "[f(a=1, c=3)]", "[f(a=1, b=2, c=3)]"})
    EXPECT_TRUE(python.allows(call));
  for (const char* call : {"[f(, b=2)]", "[f(a=1b=2)]", "[f(a=1, )]", "[f(a=2)]"}) EXPECT_FALSE(python.allows(call));
}

TEST(Harmony, AGrammarGovernsTheMessageAfterTheAnalysis) {
  const ReplyFormat plain{.reasoning = choose_reasoning_syntax("openai_gptoss", "")};
  const auto allows = [&](Case& rules, const std::string& rest) {
    const auto constraint = rules.constraint();
    std::vector<Token> tokens;
    for (const std::string& part :
         {std::string(plain.reasoning->open), std::string("Hmm."), std::string("<|end|"), std::string(">"), rest}) {
      std::ranges::copy(encode(part), std::back_inserter(tokens));
    }
    tokens.push_back(kEnd);
    return std::ranges::all_of(tokens, [&](Token token) { return constraint->accept(token); });
  };
  Case choice{plain, {.output = kYesOrNo}};
  EXPECT_TRUE(allows(choice, "<|start|>assistant<|channel|>final<|message|>yes"));
  EXPECT_FALSE(allows(choice, "yes"));
  EXPECT_FALSE(choice.allows("<|channel|>final<|message|>maybe"));

  std::mt19937 dice(1);
  choice.options.thinking_budget = 3;
  EXPECT_THAT(choice.walk(dice).joined(Kind::text), AnyOf("yes", "no"));
  Case forced{
      {.reasoning = plain.reasoning, .calls = choose_call_syntax("openai", ""), .tools = {kPing}, .must_call = true},
      {.thinking_budget = 0}};
  const Event reply = forced.walk(dice);
  EXPECT_EQ(reply.joined(Kind::call), "ping");
  EXPECT_EQ(reply.joined(Kind::text), "");
  EXPECT_EQ(reply.finish->reason, Finish::Reason::tool_calls);
}

TEST(XmlArguments, WhitespaceCannotTakeAStringOutOfItsSchema) {
  const auto allows = [](const std::string& schema, const std::string& value) {
    const Tool tool{"f", {}, R"({"properties": {"k": )" + schema + R"(}, "required": ["k"]})", true};
    return Case{{.calls = choose_call_syntax("qwen3_xml", ""), .tools = {tool}}}.allows(
        "<tool_call>\n<function=f>\n<parameter=k>\n" + value + "\n</parameter>\n</function>\n</tool_call>");
  };
  EXPECT_TRUE(allows(R"({"enum": ["red"]})", "red"));
  EXPECT_FALSE(allows(R"({"enum": ["red"]})", " red"));
  EXPECT_TRUE(allows(R"({"type": "string", "minLength": 3})", "abc <b>\n"));
  EXPECT_FALSE(allows(R"({"type": "string", "minLength": 3})", "ab"));
  EXPECT_FALSE(allows(R"({"type": "string", "maxLength": 3})", "a b c d"));
  EXPECT_TRUE(allows(R"({"type": "string", "maxLength": 3})", "<b>"));
  EXPECT_TRUE(allows(R"({"type": ["string", "null"], "format": "date"})", "2027-01-02"));
  EXPECT_TRUE(allows(R"({"type": ["string", "null"], "format": "date"})", "null"));
  EXPECT_FALSE(allows(R"({"type": ["string", "null"], "format": "date"})", "today"));
}

TEST(Thinking, TheGrammarStartsWhereTheReasoningEnds) {
  Case open{{.reasoning = thinking(), .starts_in_reasoning = true}, {.output = kYesOrNo}};
  EXPECT_TRUE(open.allows("Hmm.\n</think>\n\nyes"));
  EXPECT_FALSE(open.allows("Hmm.\n</think>\n\nmaybe"));
  EXPECT_FALSE(open.allows("yes"));

  Case undecided{{.reasoning = thinking()}, {.output = kYesOrNo}};
  EXPECT_TRUE(undecided.allows("<think>Hmm.</think>no"));
  EXPECT_TRUE(undecided.allows("no"));

  Case closed{{.reasoning = thinking(), .starts_in_answer = true}, {.output = kYesOrNo}};
  EXPECT_TRUE(closed.allows("no"));
  EXPECT_FALSE(closed.allows("<think>Hmm.</think>no"));
}

TEST(Thinking, AClosingTagSpeltInPiecesCounts) {
  const auto rules = Case{{.reasoning = thinking(), .starts_in_reasoning = true}, {.output = kYesOrNo}}.constraint();
  for (const char letter : std::string_view("<</think>")) ASSERT_TRUE(rules->accept(encode({&letter, 1}).front()));
  EXPECT_FALSE(rules->accept(encode("m").front()));
}

TEST(Thinking, ABudgetForcesTheClosingTag) {
  std::mt19937 dice(3);
  for (const int budget : {0, 1, 9}) {
    Case limited{{.reasoning = thinking(), .starts_in_reasoning = true},
                 {.output = kYesOrNo, .thinking_budget = budget}};
    const Event reply = limited.walk(dice);
    EXPECT_EQ(reply.tokens.at(budget).token, encode("</think>").front());
    EXPECT_THAT(reply.joined(Kind::text), AnyOf("yes", "no"));
  }
  Case alone{{.reasoning = thinking()}, {.thinking_budget = 1}};
  EXPECT_TRUE(alone.allows("An answer of any length."));
  EXPECT_TRUE(alone.allows("<think>a</think>An answer of any length."));
  EXPECT_FALSE(alone.allows("<think>a b</think>"));
}

// Drafts may hold the end of the reasoning at any place, and any number of them may be taken back.
TEST(Drafts, RollingBackRestoresEveryMask) {
  const std::vector<Token> reply = encode("<think>a b c</think>\n\nyes");
  for (Case rules : {Case{{.reasoning = thinking()}, {.output = kYesOrNo, .thinking_budget = 3}},
                     Case{{}, {.bad_words = {"b d", "yes no"}}}}) {
    const auto constraint = rules.constraint();
    for (size_t done = 0; done < reply.size(); ++done) {
      const Mask before = mask_of(*constraint->clone());
      for (size_t drafts = 1; done + drafts <= reply.size(); ++drafts) {
        for (size_t i = 0; i < drafts; ++i) ASSERT_TRUE(constraint->accept(reply[done + i]));
        constraint->roll_back(static_cast<int>(drafts));
        ASSERT_EQ(mask_of(*constraint), before);
      }
      const std::vector<Token> allowed = allowed_by(*constraint);
      for (Token token = 0; token < kVocabSize; ++token) {
        const bool accepted = constraint->accept(token);
        ASSERT_EQ(accepted, std::ranges::binary_search(allowed, token)) << done << " " << token;
        if (accepted) constraint->roll_back(1);
      }
      ASSERT_TRUE(constraint->accept(reply[done]));
    }
  }
}

TEST(Words, ABadWordIsBannedAtItsLastToken) {
  Case rules{{}, {.bad_words = {"brown box"}}};
  EXPECT_TRUE(rules.allows("a brown fox in a box"));
  EXPECT_FALSE(rules.allows("a brown box"));
  EXPECT_FALSE(rules.allows("brown box"));
  EXPECT_EQ(allowed_by(*Case{{}, {.allowed_tokens = {{70, 5}}}}.constraint()), (std::vector<Token>{5, 70}));
}

TEST(Grammars, ASpecialTokenIsNoText) {
  const auto rules = Case{{}, {.output = OutputFormat{OutputFormat::Kind::regex, ".+"}}}.constraint();
  for (const Token token : allowed_by(*rules)) {
    EXPECT_FALSE(text().tokenizer().is_special(token) || text().tokenizer().bytes(token).empty()) << token;
  }
}

TEST(Grammars, OneIsCompiledOnce) {
  Grammars grammars(text(), kVocabSize);
  GenerationOptions first{.output = kYesOrNo}, second = first, none;
  EXPECT_FALSE(grammars.find({}, first));
  compile(grammars, {}, first);
  EXPECT_TRUE(grammars.find({}, second));
  EXPECT_EQ(first.grammar, second.grammar);
  EXPECT_TRUE(grammars.find({}, none));
  EXPECT_EQ(none.grammar, nullptr);
}

TEST(Grammars, OneThatIsOverdueIsRefusedAndStillKept) {
  Grammars grammars(text(), kVocabSize, {.time = std::chrono::seconds(0)});
  GenerationOptions options{.output = OutputFormat{OutputFormat::Kind::regex, "(.|ab){0,100}"}};
  std::binary_semaphore ended(0);
  const auto pending = grammars.compile({}, options, [&] { ended.release(); });
  std::string refusal;
  try {
    if (pending->grammar()) GTEST_SKIP() << "the compilation ended before this thread ran again";
  } catch (const BadRequest& error) {
    refusal = error.what();
  }
  EXPECT_THAT(refusal, ::testing::HasSubstr("takes more than 0 s to compile"));
  ended.acquire();
  EXPECT_TRUE(grammars.find({}, options));
}

}  // namespace
}  // namespace sluice::chat
