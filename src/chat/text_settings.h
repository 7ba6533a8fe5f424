#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "chat/chat_template.h"
#include "chat/text_model.h"
#include "checkpoint/model_files.h"

// What a model's files and the flags say about its text. `config` is tokenizer_config.json. All of these throw Error.
namespace sluice::chat {

Json read_object_if_present(const ModelFiles& files, std::string_view name);

GenerationDefaults read_defaults(const ModelFiles& files, const TextOptions& options);

// bos_token, eos_token and the like, which a template gets as variables.
Json read_special_tokens(const ModelFiles& files, const Json& config);

ChatTemplateOptions template_options(const ModelFiles& files, const Json& config, Json variables,
                                     const TextOptions& options);

// Of --reasoning-config. Empty unless it sets one.
std::string read_reasoning_ending(const std::string& flag, const ReasoningSyntax* syntax);

// See TextModel::prefixes.
std::map<std::string, std::string> read_prefixes(const ModelFiles& files);

}  // namespace sluice::chat
