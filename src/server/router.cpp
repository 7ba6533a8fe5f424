#include "server/router.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "server/page.h"
#include "server/pooling/vector_source.h"
#include "server/reply_source.h"

namespace sluice::server {
namespace {

// A lookup reads them all, and a list of prompts makes one for each prompt.
constexpr size_t kMaxFields = 1024;

constexpr std::string_view kRequestIdRule = "must have 1 to 128 visible ASCII characters";

bool is_request_id(std::string_view id) {
  return !id.empty() && id.size() <= 128 && std::ranges::all_of(id, [](char c) { return c > ' ' && c <= '~'; });
}

std::string request_id(const http::Request& request) {
  const std::string_view given = request.header("x-request-id");
  return is_request_id(given) ? std::string(given) : random_id("");
}

http::Response json_response(const JsonText& json) { return {.body = json.text()}; }

}  // namespace

// Has one of `report`, `translate`, `inspect`, `generate` and `pool`.
struct Router::Route {
  std::string_view path;
  http::Response (Router::*report)() const = nullptr;
  JsonText (*translate)(const Field&, const Context&) = nullptr;
  Job (*inspect)(const Field&, const Context&) = nullptr;  // which is described, not run
  Job (*generate)(const Field&, const Context&) = nullptr;
  VectorJob (*pool)(const Field&, const Context&) = nullptr;
  bool needs_key = true;
  bool anthropic = false;
  bool acts = false;  // its report changes something

  std::string_view method() const { return report && !acts ? "GET" : "POST"; }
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

const Router::Route* Router::find_route(std::string_view path) const {
  static constexpr auto kRoutes = std::to_array<Route>({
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
      {.path = "/reset_prefix_cache", .report = &Router::reset_prefix_cache, .acts = true},
      {.path = "/version", .report = &Router::version},
      {.path = "/load", .report = &Router::load},
      {.path = "/", .report = &Router::page, .needs_key = false},
      {.path = "/health", .report = &Router::health, .needs_key = false},
      {.path = "/ping", .report = &Router::health, .needs_key = false},
      {.path = "/metrics", .report = &Router::metrics, .needs_key = false},
  });
  std::string_view root = options_.root_path;
  if (root.ends_with('/')) root.remove_suffix(1);
  if (path.starts_with(root) && path.substr(root.size()).starts_with('/')) path.remove_prefix(root.size());
  if (path != "/" && path.ends_with('/')) path.remove_suffix(1);
  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  return route == kRoutes.end() ? nullptr : route;
}

Router::Router(const ServerOptions& options, const Access& access, Engine& engine, const chat::TextModel& text)
    : options_(options),
      access_(access),
      engine_(engine),
      text_(text),
      names_(options.served_model_names.empty() ? std::vector{options.model} : options.served_model_names),
      started_(unix_time()),
      metrics_(engine, names_.front()),
      grammars_(text, engine.model().program.vocab_size()) {
  if (engine.image_bounds() && !engine.model().pooling) images_.emplace(engine, options.media, options.max_images);
}

std::optional<http::Response> Router::screen(const http::Request& request) {
  const Route* route = find_route(request.path);
  http::Response response;
  if (const std::optional<Failure> failure = check(request, route)) {
    response = failed(request, *failure);
  } else if (request.method != "OPTIONS") {
    if (!route->report) return std::nullopt;
    response = (this->*route->report)();
  }
  return with_headers(std::move(response), request, request_id(request));
}

http::Response Router::handle(const http::Request& request, http::Wake wake) {
  Arrival arrival{request, std::move(wake), request_id(request)};
  return guarded(arrival, [&] { return answer(arrival); });
}

http::Response Router::guarded(const Arrival& arrival, const std::function<http::Response()>& work) const {
  http::Response response;
  try {
    response = work();
  } catch (const BadRequest& error) {
    response = failed(arrival.request, {400, error.what(), error.field()});
  } catch (const image::NoRoom& error) {
    response = failed(arrival.request, {429, sluice::format("{}. Try again shortly.", error.what())});
  } catch (const std::exception& error) {
    log::error("request {} to {} failed: {}", arrival.id, arrival.request.path, error.what());
    response = failed(arrival.request, {500, error.what()});
  }
  if (response.later) return response;
  return with_headers(std::move(response), arrival.request, arrival.id);
}

http::Response Router::refuse(const http::Request& request, int status, const std::string& reason) {
  return with_headers(failed(request, {status, reason}), request, request_id(request));
}

std::optional<Failure> Router::check(const http::Request& request, const Route* route) const {
  if (auto failure = access_.check_source(request)) return failure;
  if (request.method == "OPTIONS") return std::nullopt;  // a browser's preflight carries no key
  if (auto failure = access_.check_key(request); failure && (!route || route->needs_key)) return failure;
  if (!route) return Failure{404, sluice::format("there is no endpoint {}", request.path)};
  if (route->report == &Router::tokenizer_info && !options_.enable_tokenizer_info_endpoint) {
    return Failure{404, "/tokenizer_info needs the server's flag --enable-tokenizer-info-endpoint"};
  }
  if (request.method != route->method() && !(request.method == "POST" && route->path == "/ping")) {
    return Failure{405, sluice::format("{} takes {}, not {}", route->path, route->method(), request.method)};
  }
  if (route->generate && engine_.model().pooling) {
    return Failure{400, "this model gives vectors, not text. Use /v1/embeddings, /rerank, /score or /classify",
                   "model"};
  }
  if (route->pool && !engine_.model().pooling) {
    return Failure{400, "this model gives text, not vectors. Serve an embedder or a reranker, or pass --runner pooling",
                   "model"};
  }
  if (route->queues() && metrics_.in_flight() >= options_.max_num_queued_reqs) {
    return Failure{429, sluice::format("the queue is full at {} requests (--max-num-queued-reqs). Try again shortly.",
                                       options_.max_num_queued_reqs)};
  }
  if (const auto most = options_.max_num_queued_tokens; route->queues() && most && metrics_.queued_tokens() >= *most) {
    return Failure{
        429, sluice::format("the queue is full at {} tokens (--max-num-queued-tokens). Try again shortly.", *most)};
  }
  return std::nullopt;
}

http::Response Router::answer(Arrival& arrival) {
  const http::Request& request = arrival.request;
  const Route* route = find_route(request.path);
  // The queue may have filled while the body arrived.
  if (const std::optional<Failure> failure = check(request, route)) return failed(request, *failure);

  const Field body = Field::parse(request.body);
  if (!body.is_object()) body.reject("must be a JSON object");
  if (body.size() > kMaxFields) body.reject(sluice::format("has more than {} fields", kMaxFields));
  if (const Field given = body["request_id"]) {
    if (!is_request_id(given.string())) given.reject(kRequestIdRule);
    arrival.id = given.string();
  }
  // Claude Code asks for Anthropic's small models in side tasks, whatever model it was given.
  const std::string model = body["model"].string_or("");
  if (!model.empty() && std::ranges::count(names_, model) == 0 && !(route->anthropic && model.starts_with("claude-"))) {
    return failed(
        request,
        {404, sluice::format("The model `{:.256}` does not exist. This server has `{}`.", model, names_.front()),
         "model"});
  }

  const std::optional<Pooling>& pooling = engine_.model().pooling;
  const Context context{.text = text_,
                        .replies = options_.replies,
                        .max_model_len = engine_.capacity().context,
                        .vocab_size = engine_.model().program.vocab_size(),
                        .model = names_.front(),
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

http::Response Router::proceed_when_loaded(const std::shared_ptr<Waiting>& waiting) {
  if (const std::optional<image::Pictures> pictures = waiting->pictures->pictures()) {
    images_.value().place(waiting->job.prompts.front(), *pictures);
    return proceed(std::move(waiting->job), waiting->arrival);
  }
  return {.later = [this, waiting] { return guarded(waiting->arrival, [&] { return proceed_when_loaded(waiting); }); },
          .later_by = std::chrono::steady_clock::now() + std::chrono::minutes(1)};
}

http::Response Router::proceed(Job job, const Arrival& arrival) {
  if (job.describe) return json_response(job.describe(job));
  if (grammars_.find(job.prompts.front(), job.options)) return start(std::move(job), arrival);
  auto pending = grammars_.compile(job.prompts.front(), job.options, arrival.wake);
  if (!pending) {
    return failed(arrival.request, {429, sluice::format("{} other grammars are being compiled. Try again shortly.",
                                                        grammars_.limits().at_once)});
  }
  return start_when_compiled(std::make_shared<Waiting>(Waiting{arrival, std::move(job), std::move(pending)}));
}

http::Response Router::start_when_compiled(const std::shared_ptr<Waiting>& waiting) {
  waiting->job.options.grammar = waiting->pending->grammar();
  if (waiting->job.options.grammar) return start(std::move(waiting->job), waiting->arrival);
  return {.later = [this, waiting] { return guarded(waiting->arrival, [&] { return start_when_compiled(waiting); }); },
          .later_by = waiting->pending->deadline()};
}

http::Response Router::start(Job job, const Arrival& arrival) {
  http::Response response{.streamed = arrival.streamed};
  if (response.streamed) {
    response.content_type = "text/event-stream; charset=utf-8";
    response.headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}};
  }
  for (const char* ignored : job.ignored) response.headers.emplace_back("Sluice-Ignored", ignored);
  if (options_.seed && !job.options.seed) job.options.seed = random_bits(*options_.seed, seeded_++);
  const ReplySource::Setting setting{engine_, text_, metrics_, arrival.time,
                                     find_route(arrival.request.path)->write_error()};
  response.source = std::make_unique<ReplySource>(std::move(job), setting, arrival.wake);
  return response;
}

http::Response Router::with_headers(http::Response response, const http::Request& request, std::string id) const {
  log::write(options_.enable_log_requests && request.method == "POST" ? log::Level::info : log::Level::debug,
             sluice::format("request {}: {} {} {}", id, request.method, request.path, response.status));
  response.headers.emplace_back("X-Request-Id", std::move(id));
  for (auto& header : access_.cors_headers(request)) response.headers.push_back(std::move(header));
  return response;
}

http::Response Router::failed(const http::Request& request, const Failure& failure) const {
  const Route* route = find_route(request.path);
  http::Response response = json_response((route ? route->write_error() : openai_error)(failure));
  response.status = failure.status;
  if (failure.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (failure.status == 405) response.headers.emplace_back("Allow", route->method());
  if (failure.status == 429) response.headers.emplace_back("Retry-After", "1");
  return response;
}

http::Response Router::page() const { return page_response(); }

http::Response Router::health() const {
  return {.status = engine_.healthy() ? 200 : 503, .content_type = "text/plain"};
}

http::Response Router::metrics() const {
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8", .body = metrics_.text()};
}

http::Response Router::models() const {
  JsonText cards = array();
  for (const std::string& name : names_) {
    cards.push(object({{"id", name},
                       {"object", "model"},
                       {"created", started_},
                       {"owned_by", "sluice"},
                       {"root", options_.model},
                       {"parent", nullptr},
                       {"max_model_len", engine_.capacity().context}}));
  }
  return json_response(object({{"object", "list"}, {"data", cards}}));
}

http::Response Router::tokenizer_info() const { return {.body = text_.tokenizer_info()}; }

http::Response Router::reset_prefix_cache() const {
  engine_.reset_prefix_cache();
  return json_response(object({{"success", true}}));
}

http::Response Router::version() const { return json_response(object({{"version", SLUICE_VERSION}})); }

http::Response Router::load() const { return json_response(object({{"server_load", metrics_.in_flight()}})); }

}  // namespace sluice::server
