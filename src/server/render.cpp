// POST /v1/chat/completions/render and /v1/completions/render, from which a router learns a request's tokens.
#include "server/dialect.h"

namespace sluice::server {
namespace {

JsonText json_of(const chat::GenerationOptions& options) {
  const SamplingParams& sampling = options.sampling;
  return object({{"n", options.n},
                 {"temperature", sampling.temperature},
                 {"top_p", sampling.top_p},
                 {"top_k", sampling.top_k},
                 {"min_p", sampling.min_p},
                 {"presence_penalty", sampling.presence_penalty},
                 {"frequency_penalty", sampling.frequency_penalty},
                 {"repetition_penalty", sampling.repetition_penalty},
                 {"max_tokens", options.max_tokens},
                 {"min_tokens", options.min_tokens},
                 {"stop", options.stop},
                 {"stop_token_ids", options.stop_tokens},
                 {"ignore_eos", options.ignore_eos}});
}

// vLLM's GenerateRequest.
JsonText rendered(const Job& job, const chat::Prompt& prompt, const Field& body, const Context& context) {
  return object({{"request_id", context.request_id},
                 {"token_ids", prompt.tokens},
                 {"features", nullptr},
                 {"sampling_params", json_of(job.options)},
                 {"model", context.model},
                 {"stream", body["stream"].boolean_or(false)},
                 {"cache_salt", job.options.cache_salt.empty() ? JsonText() : job.options.cache_salt},
                 {"priority", job.options.priority}});
}

}  // namespace

Job render_chat_completion(const Field& body, const Context& context) {
  Job job = read_chat_completion(body, context);
  job.describe = [body, context](const Job& ready) { return rendered(ready, ready.prompts.front(), body, context); };
  return job;
}

JsonText render_completion(const Field& body, const Context& context) {
  const Job job = read_completion(body, context);
  JsonText requests = array();
  for (const chat::Prompt& prompt : job.prompts) requests.push(rendered(job, prompt, body, context));
  return requests;
}

}  // namespace sluice::server
