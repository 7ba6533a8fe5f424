#pragma once

#include <string>
#include <vector>

namespace sluice {

// How a model that ends with op::Pool makes one vector of a text.
struct Pooling {
  enum class Rows { first, mean, last };

  // Small enough for the host.
  struct Dense {
    std::vector<float> weights;  // [outputs, inputs]
    std::vector<float> bias;     // of each output
    bool tanh = false;
  };

  Rows rows = Rows::last;
  std::vector<Dense> dense;
  int width = 0;  // of what `project` returns

  // A classifier or reranker has a label for each element, which is a logit. An embedder has none.
  std::vector<std::string> labels;
  bool normalised = false;   // an embedding is to be scaled to length 1, after any cut to fewer dimensions
  bool independent = false;  // logits become probabilities by a sigmoid each, not by a softmax
  bool raw_scores = false;   // the checkpoint asks that they stay logits by default
  bool truncatable = false;  // the checkpoint says that a prefix of an embedding is an embedding (Matryoshka)

  // Takes a result of op::Pool through `dense`.
  std::vector<float> project(std::vector<float> pooled) const;
};

}  // namespace sluice
