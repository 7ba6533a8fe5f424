#pragma GCC visibility push(default)
#include "sluice.h"
#pragma GCC visibility pop

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "base/base64.h"
#include "capi/service.h"
#include "cli/arguments.h"

using sluice::reject;
using sluice::server::Field;
using sluice::server::JsonText;

struct sluice_model {
  std::shared_ptr<sluice::capi::Service> service;
};

struct sluice_reply {
  sluice::capi::Exchange exchange;
  sluice_chunk chunk{};
  std::string json, text, reasoning, finish_reason;  // what `chunk` points to
};

namespace {

// A fixed buffer, so that reporting cannot fail in turn.
thread_local char last_error[2048];

sluice_status report(sluice_status status, const char* message) {
  std::strncpy(last_error, message, sizeof last_error - 1);
  return status;
}

// Every entry point that can fail runs in here, since no exception may reach C.
sluice_status guarded(const auto& work) {
  try {
    return work();
  } catch (const sluice::capi::Cancelled& error) {
    return report(SLUICE_CANCELLED, error.what());
  } catch (const sluice::capi::Busy& error) {
    return report(SLUICE_BUSY, error.what());
  } catch (const sluice::BadRequest& error) {
    return report(SLUICE_INVALID, error.what());
  } catch (const std::exception& error) {
    return report(SLUICE_FAILED, error.what());
  }
}

// For work that can fail only through the caller's fault.
auto blaming_caller(const auto& work) {
  try {
    return work();
  } catch (const std::runtime_error& error) {
    throw sluice::BadRequest({}, error.what());
  }
}

template <typename T>
T* required(T* pointer, const char* name) {
  if (!pointer) reject(name, "{} must not be NULL", name);
  return pointer;
}

template <typename T>
std::span<T> span_of(T* first, size_t count, const char* name) {
  return {count > 0 ? required(first, name) : first, count};
}

template <typename T>
sluice_status hand_over(std::span<const T> result, std::span<T> buffer, size_t& length) {
  length = result.size();
  if (length > buffer.size()) return report(SLUICE_TOO_SMALL, "the buffer is too small");
  std::ranges::copy(result, buffer.begin());
  return SLUICE_OK;
}

sluice::cli::Serve read_flags(const char* name, const char* const* flags) {
  std::vector<std::string> arguments{"serve", name};
  for (; flags && *flags; ++flags) {
    const std::string& flag = arguments.emplace_back(*flags);
    if (flag == "--config" || flag.starts_with("--config=")) reject("flags", "--config is only for the sluice program");
  }
  const auto command = blaming_caller([&] { return sluice::cli::parse_arguments(arguments); });
  if (!command) reject("flags", "the flags ask for help, which has been printed");
  return std::get<sluice::cli::Serve>(*command);
}

// A newer program's struct is accepted as long as it sets nothing that this library does not know.
sluice_options read_options(const sluice_options* given) {
  constexpr size_t kFirstSize = offsetof(sluice_options, stream) + sizeof given->stream, kMostSize = 4096;
  sluice_options options{};
  if (!given) return options;
  if (given->size < kFirstSize || given->size > kMostSize) reject("size", "size must be sizeof(sluice_options)");
  const std::span bytes(reinterpret_cast<const char*>(given), given->size);
  const size_t known = std::min(bytes.size(), sizeof options);
  if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; })) {
    reject("options", "the options set a field that libsluice {} does not have", SLUICE_VERSION);
  }
  std::memcpy(&options, given, known);
  return options;
}

// Of a repeated member the last one counts, so arguments win over `json`.
JsonText request_body(const sluice_options& options) {
  JsonText body = sluice::server::object();
  if (options.stream) body.add("stream_options", sluice::server::object({{"include_usage", true}}));
  if (options.json) {
    Field::parse(options.json, "json").each_member([&](const std::string& key, const Field& value) {
      if (value) body.add(key, JsonText::verbatim(value.text()));
    });
  }
  if (options.max_tokens != 0) body.add("max_tokens", options.max_tokens);
  return body.add("stream", options.stream != 0);
}

// `add_input` puts the prompt or the messages into the body.
sluice_status start(sluice_model* model, const char* path, const sluice_options* options, sluice_reply** reply,
                    const auto& add_input) {
  return guarded([&] {
    *required(reply, "reply") = nullptr;
    JsonText body = request_body(read_options(options));
    add_input(body);
    *reply = new sluice_reply{.exchange{required(model, "model")->service, {"POST", path, {}, body.text()}}};
    return SLUICE_OK;
  });
}

void read_chunk(const Field& event, sluice_reply& reply) {
  std::optional<Field> first;
  event["choices"].each([&](const Field& choice) {
    if (!first) first = choice;
  });
  const Field choice = first ? *first : Field::parse("null");  // the chunk that brings the usage has none
  const Field message = choice["delta"] ? choice["delta"] : choice["message"];
  reply.json = event.text();
  reply.text = (message ? message["content"] : choice["text"]).string_or("");
  reply.reasoning = message["reasoning"].string_or("");
  reply.finish_reason = choice["finish_reason"].string_or("");
  reply.chunk = {.json = reply.json.c_str(),
                 .text = reply.text.c_str(),
                 .reasoning = reply.reasoning.c_str(),
                 .finish_reason = reply.finish_reason.c_str(),
                 .choice = choice["index"].int_or(0),
                 .prompt_tokens = event["usage"]["prompt_tokens"].int_or(0),
                 .completion_tokens = event["usage"]["completion_tokens"].int_or(0)};
}

JsonText list_of(const char* const* texts, size_t count, const char* name) {
  JsonText list = sluice::server::array();
  for (const char* text : span_of(texts, count, name)) list.push(required(text, name));
  return list;
}

// The `data` of a reply that comes whole.
Field await_data(const sluice_model& model, const char* path, JsonText body) {
  sluice::capi::Exchange exchange(model.service, {"POST", path, {}, body.add("stream", false).text()});
  return exchange.next().value()["data"];
}

const sluice::Tokenizer& tokenizer_of(const sluice_model* model) {
  return required(model, "model")->service->text().tokenizer();
}

}  // namespace

const char* sluice_error() { return last_error; }

const char* sluice_version() { return SLUICE_VERSION; }

sluice_status sluice_open(const char* name, const char* const* flags, sluice_model** model) {
  return guarded([&] {
    *required(model, "model") = nullptr;
    *model = new sluice_model{std::make_shared<sluice::capi::Service>(read_flags(required(name, "name"), flags))};
    return SLUICE_OK;
  });
}

void sluice_close(sluice_model* model) { delete model; }

sluice_status sluice_complete(sluice_model* model, const char* prompt, const sluice_options* options,
                              sluice_reply** reply) {
  return start(model, "/v1/completions", options, reply, [&](JsonText& body) {
    if (prompt) body.add("prompt", prompt);
  });
}

sluice_status sluice_chat(sluice_model* model, const sluice_message* messages, size_t count,
                          const sluice_options* options, sluice_reply** reply) {
  return start(model, "/v1/chat/completions", options, reply, [&](JsonText& body) {
    JsonText list = sluice::server::array();
    for (const auto& [role, content] : span_of(messages, count, "messages")) {
      list.push(sluice::server::object({{"role", required(role, "role")}, {"content", required(content, "content")}}));
    }
    if (count > 0) body.add("messages", list);
  });
}

sluice_status sluice_next(sluice_reply* reply, const sluice_chunk** chunk) {
  return guarded([&] {
    *required(chunk, "chunk") = nullptr;
    const std::optional<Field> event = required(reply, "reply")->exchange.next();
    if (!event) return SLUICE_END;
    read_chunk(*event, *reply);
    *chunk = &reply->chunk;
    return SLUICE_OK;
  });
}

void sluice_cancel(sluice_reply* reply) {
  if (reply) reply->exchange.cancel();
}

void sluice_free_reply(sluice_reply* reply) { delete reply; }

sluice_status sluice_embed(sluice_model* model, const char* const* texts, size_t count, const sluice_options* options,
                           float* vectors, size_t capacity, size_t* dimensions) {
  return guarded([&] {
    const std::optional<sluice::Pooling>& pooling = required(model, "model")->service->model().pooling;
    if (!pooling || !pooling->labels.empty()) reject("model", "this model gives no embeddings");
    JsonText body = request_body(read_options(options));
    const size_t width = Field::parse(body.text())["dimensions"].int_or(pooling->width, 1);
    *required(dimensions, "dimensions") = width;
    if (count == 0) return SLUICE_OK;
    if (capacity / width < count) return report(SLUICE_TOO_SMALL, "the buffer is too small");
    auto* next = reinterpret_cast<char*>(required(vectors, "vectors"));
    body.add("input", list_of(texts, count, "texts")).add("messages", nullptr).add("encoding_format", "base64");
    await_data(*model, "/v1/embeddings", body).each([&](const Field& item) {
      next = std::ranges::copy(sluice::from_base64(item["embedding"].string()).value(), next).out;
    });
    return SLUICE_OK;
  });
}

sluice_status sluice_score(sluice_model* model, const char* query, const char* const* documents, size_t count,
                           const sluice_options* options, float* scores) {
  return guarded([&] {
    JsonText body = request_body(read_options(options));
    body.add("queries", required(query, "query")).add("documents", list_of(documents, count, "documents"));
    float* next = required(scores, "scores");
    await_data(*required(model, "model"), "/score", body).each([&](const Field& item) {
      *next++ = item["score"].number();
    });
    return SLUICE_OK;
  });
}

sluice_status sluice_tokenize(sluice_model* model, const char* text, size_t length, bool add_special_tokens,
                              int32_t* tokens, size_t capacity, size_t* count) {
  return guarded([&] {
    const std::span given = span_of(text, length, "text");
    const auto encode = [&] { return tokenizer_of(model).encode({given.data(), given.size()}, add_special_tokens); };
    return hand_over<int32_t>(blaming_caller(encode), span_of(tokens, capacity, "tokens"), *required(count, "count"));
  });
}

sluice_status sluice_detokenize(sluice_model* model, const int32_t* tokens, size_t count, char* text, size_t capacity,
                                size_t* length) {
  return guarded([&] {
    const std::string decoded = tokenizer_of(model).decode(span_of(tokens, count, "tokens"), false);
    return hand_over<char>(decoded, span_of(text, capacity, "text"), *required(length, "length"));
  });
}
