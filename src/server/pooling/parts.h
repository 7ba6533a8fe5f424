#pragma once

#include <string>
#include <vector>

#include "server/dialect.h"

// What the endpoints of embedders, classifiers and rerankers have in common.
namespace sluice::server {

using Results = std::vector<chat::Vectors::Result>;

// Each throws BadRequest for the other kind of model.
void require_embedder(const Context& context);
void require_classifier(const Context& context);

chat::VectorOptions read_vector_options(const Field& body);

// add_special_tokens, truncate_prompt_tokens and truncation_side, for the texts in `field`.
chat::InputOptions read_input_options(const Field& body, const Context& context, const char* field);

// The items of an array that is neither empty nor too long, or the field itself if it is no array.
std::vector<Field> read_items(const Field& field);

// What the checkpoint wants before a text of the kind that `input_type` names.
std::string read_prefix(const Field& body, const Context& context);

// `input`, as one or several texts or lists of token ids, or else `messages`.
std::vector<chat::Prompt> read_inputs(const Field& body, const Context& context);

// vLLM's reply, less its `data` and `usage`.
JsonText list_envelope(std::string_view id_prefix, const Context& context);
JsonText whole_list(JsonText envelope, const JsonText& data, int64_t tokens);

}  // namespace sluice::server
