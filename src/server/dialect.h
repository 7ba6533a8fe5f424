#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "chat/generation.h"
#include "chat/vectors.h"
#include "server/field.h"
#include "server/json_text.h"
#include "server/server.h"

// A dialect translates: its requests into a Job, and the Job's events into its replies.
namespace sluice::server {

// What a translator may know besides the request's body.
struct Context {
  const chat::TextModel& text;
  ReplyOptions replies;
  int max_model_len = 0;
  int vocab_size = 0;
  std::string model;
  std::string request_id;
  bool takes_images = false;
  const Pooling* pooling = nullptr;  // null if the model generates
};

// Writes one reply, either whole or as server-sent events.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // Each of `choices` is the sum of that choice's events.
  virtual JsonText whole(const chat::Generation& generation, const std::vector<chat::Event>& choices) = 0;

  virtual void stream(const chat::Generation& generation, const chat::Event& event, std::string& out) = 0;
  virtual void end_stream(const chat::Generation& generation, std::string& out) = 0;
  virtual void fail_stream(std::string_view reason, std::string& out) = 0;
};

struct Job {
  std::vector<chat::Prompt> prompts;
  chat::GenerationOptions options;
  std::unique_ptr<ReplyWriter> writer;
  std::set<const char*> ignored;                 // what agents send unasked and Sluice cannot do; the client is told
  std::function<JsonText(const Job&)> describe;  // if it is not to run: the answer, once its images are in place
};

struct VectorJob {
  std::vector<chat::Prompt> inputs;
  chat::VectorOptions options;
  std::function<JsonText(std::vector<chat::Vectors::Result>& results, int64_t tokens)> write;
};

struct Failure {
  int status = 500;
  std::string message;
  std::string field;
};

inline Failure too_busy(const std::string& reason) { return {429, reason + ". Try again shortly."}; }

// These throw BadRequest.
Job read_completion(const Field& body, const Context& context);
Job read_chat_completion(const Field& body, const Context& context);
Job read_response(const Field& body, const Context& context);
Job read_anthropic_message(const Field& body, const Context& context);
Job count_anthropic_tokens(const Field& body, const Context& context);
Job tokenize(const Field& body, const Context& context);
Job render_chat_completion(const Field& body, const Context& context);
JsonText render_completion(const Field& body, const Context& context);
JsonText detokenize(const Field& body, const Context& context);
VectorJob read_embeddings(const Field& body, const Context& context);
VectorJob read_cohere_embeddings(const Field& body, const Context& context);
VectorJob read_pooling(const Field& body, const Context& context);
VectorJob read_classification(const Field& body, const Context& context);
VectorJob read_scoring(const Field& body, const Context& context);
VectorJob read_reranking(const Field& body, const Context& context);

using ErrorWriter = JsonText (*)(const Failure&);
JsonText openai_error(const Failure& failure);
JsonText anthropic_error(const Failure& failure);

// Appends a server-sent event.
void write_event(std::string& out, const JsonText& data, std::string_view name = {});

// `prefix` and 24 random hexadecimal digits.
std::string random_id(std::string_view prefix);

int64_t unix_time();

}  // namespace sluice::server
