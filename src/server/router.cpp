#include "server/router.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "server/page.h"
#include "server/pooling/vector_source.h"
#include "server/reply_source.h"

namespace sluice::server {
namespace {

// A lookup reads them all, and a list of prompts makes one for each prompt.
constexpr size_t kMaxFields = 1024;

}  // namespace

// Has one of `report`, `translate`, `inspect`, `generate` and `pool`.
struct Router::Route {
  std::string_view path;
  http::Response (Router::*report)() const = nullptr;
  JsonText (*translate)(const Field&, const Context&) = nullptr;
  Job (*inspect)(const Field&, const Context&) = nullptr;  // which is described, not run
  Job (*generate)(const Field&, const Context&) = nullptr;
  VectorJob (*pool)(const Field&, const Context&) = nullptr;
  std::string_view methods = report ? "GET" : "POST";
  bool needs_key = true;
  bool anthropic = false;

  bool queues() const { return generate || pool; }
  ErrorWriter write_error() const { return anthropic ? anthropic_error : openai_error; }
};

// A request whose body has come.
struct Router::Arrival {
  const http::Request& request;  // outlives Response::later
  http::Wake wake;
  std::string id;
  bool streamed = false;
  Metrics::Clock::time_point time = Metrics::Clock::now();
};

// A request whose images are being loaded, or whose grammar is being compiled.
struct Router::Waiting {
  Arrival arrival;
  Job job;
  std::unique_ptr<chat::Grammars::Pending> pending;
  std::unique_ptr<image::Loader::Pending> pictures;
};

const Router::Route* Router::find_route(const http::Request& request) const {
  // Not constexpr: under UBSan, GCC cannot compare a function's address with null while compiling (its bug 71962).
  static const auto kRoutes = std::to_array<Route>({
      {.path = "/v1/chat/completions", .generate = read_chat_completion},
      {.path = "/v1/completions", .generate = read_completion},
      {.path = "/v1/responses", .generate = read_response},
      {.path = "/v1/messages", .generate = read_anthropic_message, .anthropic = true},
      {.path = "/v1/messages/count_tokens", .inspect = count_anthropic_tokens, .anthropic = true},
      {.path = "/v1/embeddings", .pool = read_embeddings},
      {.path = "/v2/embed", .pool = read_cohere_embeddings},
      {.path = "/pooling", .pool = read_pooling},
      {.path = "/classify", .pool = read_classification},
      {.path = "/score", .pool = read_scoring},
      {.path = "/v1/score", .pool = read_scoring},
      {.path = "/rerank", .pool = read_reranking},
      {.path = "/v1/rerank", .pool = read_reranking},
      {.path = "/v2/rerank", .pool = read_reranking},
      {.path = "/tokenize", .inspect = tokenize},
      {.path = "/v1/chat/completions/render", .inspect = render_chat_completion},
      {.path = "/v1/completions/render", .translate = render_completion},
      {.path = "/detokenize", .translate = detokenize},
      {.path = "/v1/models", .report = &Router::models},
      {.path = "/tokenizer_info", .report = &Router::tokenizer_info},
      {.path = "/reset_prefix_cache", .report = &Router::reset_prefix_cache, .methods = "POST"},
      {.path = "/version", .report = &Router::version},
      {.path = "/load", .report = &Router::load},
      {.path = "/", .report = &Router::page, .needs_key = false},
      {.path = "/health", .report = &Router::health, .needs_key = false},
      {.path = "/ping", .report = &Router::health, .methods = "GET, POST", .needs_key = false},
      {.path = "/metrics", .report = &Router::metrics, .needs_key = false},
  });
  const auto* route = std::ranges::find(kRoutes, path_of(request), &Route::path);
  return route == kRoutes.end() ? nullptr : route;
}

Router::Router(const ServerOptions& options, const Access& access, Engine& engine, const chat::TextModel& text)
    : Api(options, access),
      engine_(engine),
      text_(text),
      metrics_(engine, model_name()),
      grammars_(text, engine.model().program.vocab_size()) {
  if (engine.image_bounds() && !engine.model().pooling) images_.emplace(engine, options.media, options.max_images);
}

std::optional<Api::Terms> Router::terms_of(const http::Request& request) const {
  const Route* route = find_route(request);
  if (!route) return std::nullopt;
  return Terms{route->methods, route->needs_key, route->write_error()};
}

std::optional<http::Response> Router::answer_at_once(const http::Request& request) {
  const Route* route = find_route(request);
  if (const std::optional<Failure> failure = check(route)) return failed(request, *failure);
  if (route->report) return (this->*route->report)();
  return std::nullopt;
}

http::Response Router::handle(const http::Request& request, http::Wake wake) {
  Arrival arrival{request, std::move(wake), request_id(request)};
  return guarded(request, arrival.id, [&] { return answer(arrival); });
}

std::optional<Failure> Router::check(const Route* route) const {
  if (route->report == &Router::tokenizer_info && !options().enable_tokenizer_info_endpoint) {
    return Failure{404, "/tokenizer_info needs the server's flag --enable-tokenizer-info-endpoint"};
  }
  if (route->generate && engine_.model().pooling) {
    return Failure{400, "this model gives vectors, not text. Use /v1/embeddings, /rerank, /score or /classify",
                   "model"};
  }
  if (route->pool && !engine_.model().pooling) {
    return Failure{400, "this model gives text, not vectors. Serve an embedder or a reranker, or pass --runner pooling",
                   "model"};
  }
  if (route->queues() && metrics_.in_flight() >= options().max_num_queued_reqs) {
    return too_busy(
        sluice::format("the queue is full at {} requests (--max-num-queued-reqs)", options().max_num_queued_reqs));
  }
  if (const auto most = options().max_num_queued_tokens; route->queues() && most && metrics_.queued_tokens() >= *most) {
    return too_busy(sluice::format("the queue is full at {} tokens (--max-num-queued-tokens)", *most));
  }
  return std::nullopt;
}

http::Response Router::answer(Arrival& arrival) {
  const http::Request& request = arrival.request;
  const Route* route = find_route(request);
  // The queue may have filled while the body arrived.
  if (const std::optional<Failure> failure = check(route)) return failed(request, *failure);

  const Field body = Field::parse(request.body);
  if (!body.is_object()) body.reject("must be a JSON object");
  if (body.size() > kMaxFields) body.reject(sluice::format("has more than {} fields", kMaxFields));
  if (const Field given = body["request_id"]) arrival.id = request_id(given);
  // Claude Code asks for Anthropic's small models in side tasks, whatever model it was given.
  const std::string model = body["model"].string_or("");
  if (const auto failure = check_model(model); failure && !(route->anthropic && model.starts_with("claude-")))
    return failed(request, *failure);

  const std::optional<Pooling>& pooling = engine_.model().pooling;
  const Context context{.text = text_,
                        .replies = options().replies,
                        .max_model_len = engine_.capacity().context,
                        .vocab_size = engine_.model().program.vocab_size(),
                        .model = model_name(),
                        .request_id = arrival.id,
                        .takes_images = images_.has_value(),
                        .pooling = pooling ? &*pooling : nullptr};
  if (route->translate) return json_response(route->translate(body, context));
  if (route->pool) {
    return {.source = std::make_unique<VectorSource>(route->pool(body, context), engine_, metrics_, arrival.time,
                                                     arrival.wake)};
  }

  arrival.streamed = route->generate && body["stream"].boolean_or(false);
  Job job = (route->generate ? route->generate : route->inspect)(body, context);
  if (!images_ || job.prompts.front().links.empty()) return proceed(std::move(job), arrival);
  auto pictures = images_->load(job.prompts.front(), body["mm_processor_kwargs"].object_text(), job.options.cache_salt,
                                arrival.wake);
  return proceed_when_loaded(std::make_shared<Waiting>(Waiting{arrival, std::move(job), nullptr, std::move(pictures)}));
}

std::function<http::Response()> Router::resume(Stage stage, const std::shared_ptr<Waiting>& waiting) {
  return [this, stage, waiting] {
    return guarded(waiting->arrival.request, waiting->arrival.id, [&] { return (this->*stage)(waiting); });
  };
}

http::Response Router::proceed_when_loaded(const std::shared_ptr<Waiting>& waiting) {
  if (const std::optional<image::Loaded> loaded = waiting->pictures->result()) {
    images_.value().place(waiting->job.prompts.front(), loaded->pictures);
    return proceed(std::move(waiting->job), waiting->arrival);
  }
  return {.later = resume(&Router::proceed_when_loaded, waiting),
          .later_by = std::chrono::steady_clock::now() + std::chrono::minutes(1)};
}

http::Response Router::proceed(Job job, const Arrival& arrival) {
  if (job.describe) return json_response(job.describe(job));
  if (grammars_.find(job.prompts.front(), job.options)) return start(std::move(job), arrival);
  auto pending = grammars_.compile(job.prompts.front(), job.options, arrival.wake);
  if (!pending)
    return failed(arrival.request,
                  too_busy(sluice::format("{} other grammars are being compiled", grammars_.limits().at_once)));
  return start_when_compiled(std::make_shared<Waiting>(Waiting{arrival, std::move(job), std::move(pending)}));
}

http::Response Router::start_when_compiled(const std::shared_ptr<Waiting>& waiting) {
  waiting->job.options.grammar = waiting->pending->grammar();
  if (waiting->job.options.grammar) return start(std::move(waiting->job), waiting->arrival);
  return {.later = resume(&Router::start_when_compiled, waiting), .later_by = waiting->pending->deadline()};
}

http::Response Router::start(Job job, const Arrival& arrival) {
  http::Response response{.streamed = arrival.streamed};
  if (response.streamed) {
    response.content_type = "text/event-stream; charset=utf-8";
    response.headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}};
  }
  for (const char* ignored : job.ignored) response.headers.emplace_back("Sluice-Ignored", ignored);
  if (options().seed && !job.options.seed) job.options.seed = random_bits(*options().seed, seeded_++);
  const ReplySource::Setting setting{engine_, text_, metrics_, arrival.time,
                                     find_route(arrival.request)->write_error()};
  response.source = std::make_unique<ReplySource>(std::move(job), setting, arrival.wake);
  return response;
}

http::Response Router::page() const { return page_response(); }

http::Response Router::metrics() const {
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8", .body = metrics_.text()};
}

http::Response Router::models() const { return list_models(engine_.capacity().context); }

http::Response Router::tokenizer_info() const { return {.body = text_.tokenizer_info()}; }

http::Response Router::reset_prefix_cache() const {
  engine_.reset_prefix_cache();
  return json_response(object({{"success", true}}));
}

http::Response Router::load() const { return json_response(object({{"server_load", metrics_.in_flight()}})); }

}  // namespace sluice::server
