#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/dialect.h"
#include "server/openai/logprobs.h"

namespace sluice::server {

// What the replies of chat and plain completions share: the envelope, usage, and how a choice ends.
class ChoicesWriter : public ReplyWriter {
 public:
  JsonText whole(const chat::Generation& generation, const std::vector<chat::Event>& choices) final;
  void stream(const chat::Generation& generation, const chat::Event& event, std::string& out) final;
  void end_stream(const chat::Generation& generation, std::string& out) final;
  void fail_stream(std::string_view reason, std::string& out) final;

 protected:
  struct Names {
    std::string_view id_prefix, whole, chunk;
  };

  // What has been written of one choice.
  struct Progress {
    bool started = false;
    int64_t tokens = 0;
    int64_t characters = 0;
    int calls = 0;
  };

  ChoicesWriter(const Field& body, const Context& context, const Names& names);

  // Adds the dialect's own members to `choice`. `event` is the next of a stream, or a whole reply.
  virtual void write_choice(const chat::Generation& generation, const chat::Event& event, Progress& progress,
                            JsonText& choice) const = 0;

  // Adds members to a whole reply, or to the first chunk of a choice.
  virtual void write_opening(const chat::Generation&, const chat::Event&, JsonText&) const {}

  // Adds prompt_token_ids and prompt_logprobs, if they were asked for.
  void write_prompt(const chat::Generation& generation, const chat::Event& event, JsonText& json) const;

  bool streamed() const { return streamed_; }
  const LogprobWriter& logprobs() const { return logprobs_; }

 private:
  JsonText choice(const chat::Generation& generation, const chat::Event& event);
  void write_timing(const chat::Generation& generation, JsonText& json) const;

  bool streamed_;
  bool timed_;
  bool final_usage_;
  bool running_usage_;
  bool named_call_;
  bool token_ids_;
  bool prompt_logprobs_;
  LogprobWriter logprobs_;
  JsonText envelope_;
  std::vector<Progress> progress_;
};

// The options of read_generation_options, and those that only these two endpoints have.
chat::GenerationOptions read_choices_options(const Field& body, const Context& context);

}  // namespace sluice::server
