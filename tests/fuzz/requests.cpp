// The input is the body of a request, which every dialect reads.
#include "base/error.h"
#include "server/dialect.h"
#include "target.h"

void sluice::fuzz::run(std::string_view input) {
  using namespace server;
  static const chat::TextModel text("model");
  const Context context{.text = text, .max_model_len = 4096, .vocab_size = text.tokenizer().size()};
  const Field body = Field::parse(input);
  const auto attempt = [&](auto read) {
    try {
      read(body, context);
    } catch (const BadRequest&) {
    } catch (const Error& error) {
      check(false, error.what());  // the client would get a 500
    }
  };
  for (const auto read : {read_completion, read_chat_completion, read_response, read_anthropic_message, tokenize})
    attempt(read);
  attempt(detokenize);
}
