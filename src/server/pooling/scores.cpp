// POST /score and /rerank. A reranker reads each pair as one input, and with an embedder the score is the cosine.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "server/pooling/parts.h"

namespace sluice::server {
namespace {

// Of the instruction and the one query, which are read again with every document.
constexpr size_t kMaxRepeatedBytes = size_t{64} << 20;

// Jina's and Cohere's clients may wrap a text in an object.
const std::string& text_of(const Field& field) { return (field.is_object() ? field["text"] : field).string(); }

// The one query with each document, or each with its own.
class Scoring {
 public:
  Scoring(const Field& queries, const Field& documents, const Context& context)
      : queries_(read_items(queries)), documents_(read_items(documents)), by_cosine_(context.pooling->labels.empty()) {
    if (context.pooling->labels.size() > 1) {
      reject("model", "this model has {} classes, and a score needs one. Use /classify",
             context.pooling->labels.size());
    }
    if (queries_.size() > 1 && queries_.size() != documents_.size()) {
      queries.reject(sluice::format("must have one item, or as many as {}", documents.path()));
    }
  }

  VectorJob job(const Field& body, const Context& context) const {
    body.refuse_if_set({"max_tokens_per_doc", "max_tokens_per_query", "max_chunks_per_doc", "rank_fields"});
    VectorJob job{.options = read_vector_options(body)};
    const chat::InputOptions options = read_input_options(body, context, "documents");
    if (by_cosine_) {
      body.refuse_if_set({"instruction"});
      job.options.activated = true;
      for (const Field& query : queries_) job.inputs.push_back(context.text.input(text_of(query), options));
    }
    std::optional<std::string> instruction;
    if (const Field field = body["instruction"]) instruction = field.string();
    const size_t repeated = instruction.value_or("").size() + (queries_.size() == 1 ? text_of(queries_[0]).size() : 0);
    if (!by_cosine_ && repeated * documents_.size() > kMaxRepeatedBytes) {
      reject("documents", "there are too many documents for so long a query. Split the request.");
    }
    for (size_t i = 0; i < documents_.size(); ++i) {
      const std::string& document = text_of(documents_[i]);
      job.inputs.push_back(by_cosine_
                               ? context.text.input(document, options)
                               : context.text.input({text_of(queries_[query_of(i)]), document, instruction}, options));
    }
    return job;
  }

  std::vector<float> scores(const Results& results) const {
    std::vector<float> scores(documents_.size());
    for (size_t i = 0; i < scores.size(); ++i) {
      const std::vector<float>& own = results[(by_cosine_ ? queries_.size() : 0) + i].vectors.front();
      const std::vector<float>& query = results[query_of(i)].vectors.front();
      scores[i] = by_cosine_ ? std::inner_product(own.begin(), own.end(), query.begin(), 0.0F) : own.front();
    }
    return scores;
  }

  const std::string& document(size_t index) const { return text_of(documents_[index]); }

 private:
  size_t query_of(size_t document) const { return std::min(document, queries_.size() - 1); }

  std::vector<Field> queries_, documents_;
  bool by_cosine_;
};

}  // namespace

VectorJob read_scoring(const Field& body, const Context& context) {
  const Scoring scoring(first_given({body["queries"], body["text_1"], body["data_1"]}),
                        first_given({body["documents"], body["items"], body["text_2"], body["data_2"]}), context);
  VectorJob job = scoring.job(body, context);
  job.write = [scoring, envelope = list_envelope("score-", context)](Results& results, int64_t tokens) {
    JsonText data = array();
    for (int index = 0; const float score : scoring.scores(results)) {
      data.push(object({{"index", index++}, {"object", "score"}, {"score", score}}));
    }
    return whole_list(envelope, data, tokens);
  };
  return job;
}

VectorJob read_reranking(const Field& body, const Context& context) {
  text_of(body["query"]);
  const Scoring scoring(body["query"], body["documents"], context);
  const size_t top = body["top_n"].int_or(0, 0);
  const bool with_texts = body["return_documents"].boolean_or(true);
  VectorJob job = scoring.job(body, context);
  job.write = [=, id = "rerank-" + context.request_id, model = context.model](Results& results, int64_t tokens) {
    const std::vector<float> scores = scoring.scores(results);
    std::vector<size_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {},
                             [&](size_t index) { return std::isnan(scores[index]) ? INFINITY : -scores[index]; });
    if (top > 0) order.resize(std::min(top, order.size()));
    JsonText ranked = array();
    for (const size_t index : order) {
      JsonText entry = object({{"index", index}, {"relevance_score", scores[index]}});
      if (with_texts) entry.add("document", object({{"text", scoring.document(index)}}));
      ranked.push(entry);
    }
    const JsonText usage = object({{"prompt_tokens", tokens}, {"total_tokens", tokens}});
    return object({{"id", id}, {"model", model}, {"usage", usage}, {"results", ranked}});
  };
  return job;
}

}  // namespace sluice::server
