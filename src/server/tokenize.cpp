// POST /tokenize and /detokenize
#include "base/format.h"
#include "server/dialect.h"
#include "server/request_parts.h"

namespace sluice::server {

Job tokenize(const Field& body, const Context& context) {
  const chat::PromptOptions options{.add_special_tokens = read_prompt_options(body, context).add_special_tokens};
  Job job;
  job.prompts.push_back(
      body["messages"] ? context.text.prompt(read_conversation(body, context, {.use = chat::ToolUse::none}), options)
                       : context.text.prompt(body["prompt"].string(), options));
  job.describe = [context, with_names = body["return_token_strs"].boolean_or(false)](const Job& ready) {
    const std::vector<Token>& tokens = ready.prompts.front().tokens;
    JsonText names;
    if (with_names) {
      names = array();
      for (const Token token : tokens) names.push(context.text.tokenizer().bytes(token));
    }
    return object({{"count", tokens.size()},
                   {"max_model_len", context.max_model_len},
                   {"tokens", tokens},
                   {"token_strs", names}});
  };
  return job;
}

JsonText detokenize(const Field& body, const Context& context) {
  const Tokenizer& tokenizer = context.text.tokenizer();
  const Field field = body["tokens"];
  const std::vector<Token> tokens = field.tokens();
  for (const Token token : tokens) {
    if (token >= context.vocab_size)
      field.reject(sluice::format("holds {}, which is not one of the model's ids", token));
  }
  return object({{"prompt", tokenizer.decode(tokens, /*skip_special_tokens=*/false)}});
}

}  // namespace sluice::server
