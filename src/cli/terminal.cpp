// `complete` and `chat`: one user at a terminal.

#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "chat/generation.h"
#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/output.h"

namespace sluice::cli {
namespace {

using Kind = chat::Piece::Kind;

// One slot and its pages are all that one user can fill.
ModelFlags for_one_user(ModelFlags flags) {
  flags.engine.max_num_seqs = flags.engine.max_num_seqs.value_or(1);
  return flags;
}

// A model's text must not drive the terminal.
std::string without_controls(std::string text) {
  std::erase_if(text, [](unsigned char c) { return (c < ' ' && c != '\n' && c != '\t') || c == 0x7F; });
  return text;
}

// The answer goes to standard output, and the reasoning to standard error.
void show(const chat::Piece& piece) {
  FILE* stream = piece.kind == Kind::reasoning ? stderr : stdout;
  const bool terminal = isatty(fileno(stream)) != 0;
  const std::string text = terminal ? without_controls(piece.text) : piece.text;
  if (stream == stdout) return print(text);
  std::cerr << (terminal ? "\x1b[2m" + text + "\x1b[0m" : text);
}

// Shows the reply as it is written, and returns all of it.
chat::Event stream_reply(Loaded& loaded, chat::Prompt prompt, const SamplingFlags& sampling,
                         std::optional<int> max_tokens) {
  chat::Generation generation(
      loaded.engine(), loaded.text(), {std::move(prompt)},
      {.sampling = sampling.over(loaded.text().defaults().sampling), .seed = sampling.seed, .max_tokens = max_tokens});
  chat::Event reply;
  while (!generation.finished()) {
    for (chat::Event& event : generation.wait()) {
      for (const chat::Piece& piece : event.pieces) show(piece);
      reply += std::move(event);
    }
  }
  print("\n");
  return reply;
}

std::optional<std::string> read_message(bool interactive) {
  for (std::string line;;) {
    if (interactive) std::cerr << "\n> ";
    if (!std::getline(std::cin, line)) return std::nullopt;
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    line.erase(line.find_last_not_of(" \t\r") + 1);
    if (line == "/exit") return std::nullopt;
    if (!line.empty()) return line;
  }
}

}  // namespace

void run(const Complete& command) {
  Loaded loaded(for_one_user(command.model));
  stream_reply(loaded, loaded.text().prompt(command.prompt), command.sampling, command.max_tokens);
}

void run(const Chat& command) {
  Loaded loaded(for_one_user(command.model));
  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) std::cerr << "Each line is a message. /clear starts over; /exit or Ctrl-D ends the chat.\n";

  chat::Conversation opening;
  if (!command.system_prompt.empty())
    opening.messages = {{.role = chat::Role::system, .content = command.system_prompt}};
  chat::Conversation conversation = opening;
  while (const std::optional<std::string> line = read_message(interactive)) {
    if (*line == "/clear") {
      conversation = opening;
      continue;
    }
    conversation.messages.push_back({.role = chat::Role::user, .content = *line});
    try {
      const chat::Event reply =
          stream_reply(loaded, loaded.text().prompt(conversation), command.sampling, command.max_tokens);
      chat::Message& answer = conversation.messages.emplace_back(
          chat::Message{.role = chat::Role::assistant, .content = reply.joined(Kind::text)});
      if (std::string reasoning = reply.joined(Kind::reasoning); !reasoning.empty())
        answer.reasoning = std::move(reasoning);
    } catch (const BadRequest& error) {
      if (!interactive) throw;
      log::error("{} (/clear starts over)", error.what());
      conversation.messages.pop_back();
    }
  }
}

}  // namespace sluice::cli
