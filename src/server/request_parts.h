#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/dialect.h"

// What the dialects' requests have in common.
namespace sluice::server {

// Sampling, stopping and vLLM's extras, under the names that OpenAI and vLLM give them.
chat::GenerationOptions read_generation_options(const Field& body, const Context& context);

// Beyond the context it is cut later, so any size will do.
std::optional<int> read_max_tokens(const Field& field, int least = 1);

// A string or an array of them.
std::vector<std::string> read_phrases(const Field& field);

// Adds a string to a message, or an array of parts as any of the dialects writes them.
void read_content(const Field& content, chat::Message& message, const Context& context);
void read_part(const Field& part, chat::Message& message, const Context& context);

// Neighbouring parts of a text are joined by a newline.
void append_part(std::string& text, const std::string& part);

// A chat completion's messages, tools and template arguments.
chat::Conversation read_conversation(const Field& body, const Context& context, chat::ToolChoice choice);

chat::Role read_role(const Field& role);
chat::Tool read_tool(const Field& tool, std::string_view schema_key);

// A JSON object, or a string that holds one.
std::string read_arguments(const Field& arguments);

// OpenAI's tool_choice and parallel_tool_calls.
chat::ToolChoice read_tool_choice(const Field& body);

// chat_template_kwargs, with the arguments that other fields stand for.
std::string read_template_arguments(const Field& body, const Field& effort, std::optional<bool> thinking = {});

// add_special_tokens, and the context unless the prompt is to be cut to it.
chat::PromptOptions read_prompt_options(const Field& body, const Context& context);

// truncate_prompt_tokens, up to `most` and with `fitting` for -1, and truncation_side with its default.
EncodeOptions read_truncation(const Field& body, int fitting, int most, bool left);
chat::Prompt cut(chat::Prompt prompt, const EncodeOptions& options);

// Both, for a prompt that gets a reply.
chat::Prompt truncate(chat::Prompt prompt, const Field& body, const Context& context);

}  // namespace sluice::server
