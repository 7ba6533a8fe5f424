// POST /v1/embeddings, /pooling and /classify, and Cohere's /v2/embed.
#include <algorithm>
#include <bit>
#include <utility>

#include "base/base64.h"
#include "base/format.h"
#include "server/pooling/parts.h"

namespace sluice::server {
namespace {

// LiteLLM sends an empty format where its caller gave none.
bool wants_base64(const Field& body) {
  if (const Field dtype = body["embed_dtype"]) dtype.one_of({"float32"});
  if (const Field order = body["endianness"]) order.one_of({"native", "little"});
  const Field format = body["encoding_format"];
  return format.is_set() && format.one_of({"float", "base64"}) == "base64";
}

std::optional<int> read_dimensions(const Field& field) {
  return field ? std::optional(field.int_or(0, 1)) : std::nullopt;
}

std::string packed(const std::vector<float>& values) {
  static_assert(std::endian::native == std::endian::little);
  return to_base64({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
}

JsonText vectors_json(const std::vector<std::vector<float>>& vectors, bool per_token, bool base64) {
  if (!base64) return per_token ? JsonText(vectors) : JsonText(vectors.front());
  std::vector<float> values;
  for (const std::vector<float>& vector : vectors) values.insert(values.end(), vector.begin(), vector.end());
  return packed(values);
}

// Each item of the reply is an `object` with its vectors under `key`.
VectorJob read_list(const Field& body, const Context& context, bool per_token, const char* id_prefix, const char* kind,
                    const char* key) {
  VectorJob job{.options = read_vector_options(body)};
  job.options.per_token = per_token;
  job.options.dimensions = read_dimensions(body["dimensions"]);
  job.write = [=, envelope = list_envelope(id_prefix, context), base64 = wants_base64(body)](Results& results,
                                                                                             int64_t tokens) {
    JsonText data = array();
    for (size_t i = 0; i < results.size(); ++i) {
      data.push(object({{"index", i}, {"object", kind}, {key, vectors_json(results[i].vectors, per_token, base64)}}));
    }
    return whole_list(envelope, data, tokens);
  };
  job.inputs = read_inputs(body, context);
  return job;
}

// A bit for each value, set unless it is negative, with the first as a byte's highest. `binary` subtracts 128.
JsonText cohere_json(const std::vector<float>& vector, std::string_view type) {
  if (type == "float") return vector;
  if (type == "base64") return packed(vector);
  std::vector<int> bytes(ceil_div(static_cast<int>(vector.size()), 8), type == "binary" ? -128 : 0);
  for (size_t i = 0; i < vector.size(); ++i) bytes[i / 8] += vector[i] >= 0 ? 0x80 >> i % 8 : 0;
  return bytes;
}

}  // namespace

VectorJob read_embeddings(const Field& body, const Context& context) {
  require_embedder(context);
  return read_list(body, context, /*per_token=*/false, "embd-", "embedding", "embedding");
}

VectorJob read_pooling(const Field& body, const Context& context) {
  const Field field = body["task"];
  const std::string task = field ? field.one_of({"embed", "classify", "token_embed", "token_classify"}) : "";
  if (task.ends_with("embed")) require_embedder(context);
  if (task.ends_with("classify")) require_classifier(context);
  return read_list(body, context, task.starts_with("token_"), "pool-", "pooling", "data");
}

VectorJob read_classification(const Field& body, const Context& context) {
  require_classifier(context);
  const auto write = [envelope = list_envelope("classify-", context), &labels = context.pooling->labels](
                         Results& results, int64_t tokens) {
    JsonText data = array();
    for (size_t i = 0; i < results.size(); ++i) {
      const std::vector<float>& scores = results[i].vectors.front();
      const std::string& label = labels[std::ranges::max_element(scores) - scores.begin()];
      data.push(object({{"index", i}, {"label", label}, {"probs", scores}, {"num_classes", scores.size()}}));
    }
    return whole_list(envelope, data, tokens);
  };
  return {read_inputs(body, context), read_vector_options(body), write};
}

VectorJob read_cohere_embeddings(const Field& body, const Context& context) {
  require_embedder(context);
  body.refuse_if_set({"images", "inputs"});
  VectorJob job{.options = read_vector_options(body)};
  job.options.dimensions = read_dimensions(body["output_dimension"]);

  std::set<std::string> types;
  body["embedding_types"].each([&](const Field& type) {
    types.insert(type.one_of({"float", "base64", "binary", "ubinary"}));
  });
  if (types.empty()) types = {"float"};
  const Field texts = body["texts"], truncate = body["truncate"];
  const std::string side = truncate ? truncate.one_of({"END", "START", "NONE"}) : "END";
  chat::InputOptions options{.field = "texts", .context = context.max_model_len};
  options.encoding.truncate_left = side == "START";
  const int most = std::min(body["max_tokens"].int_or(INT32_MAX, 1), context.max_model_len);
  if (side != "NONE") options.encoding.max_tokens = most;
  const std::string prefix = read_prefix(body, context);
  for (const Field& text : read_items(texts)) {
    const auto length = std::ssize(job.inputs.emplace_back(context.text.input(prefix + text.string(), options)).tokens);
    if (length > most)
      text.reject(sluice::format("has {} tokens, and with truncate NONE the limit is {}", length, most));
  }

  job.write = [types, texts, id = "embd-" + context.request_id](Results& results, int64_t tokens) {
    JsonText embeddings = object();
    for (const std::string& type : types) {
      JsonText list = array();
      for (const auto& result : results) list.push(cohere_json(result.vectors.front(), type));
      embeddings.add(type, list);
    }
    const JsonText meta =
        object({{"api_version", object({{"version", "2"}})}, {"billed_units", object({{"input_tokens", tokens}})}});
    return object({{"id", id},
                   {"response_type", "embeddings_by_type"},
                   {"texts", JsonText::verbatim(texts.text())},
                   {"meta", meta},
                   {"embeddings", embeddings}});
  };
  return job;
}

}  // namespace sluice::server
