// `complete` and `chat`: one user at a terminal.

#include <editline/readline.h>
#include <unistd.h>

#include <atomic>
#include <clocale>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "chat/generation.h"
#include "cli/commands.h"
#include "cli/loading.h"
#include "cli/output.h"
#include "text/utf8.h"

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

// While this lives the first Ctrl-C only asks for the reply to end. A second one ends the program.
class Interruption {
 public:
  Interruption() {
    struct sigaction action {};
    action.sa_handler = [](int) { asked_ = true; };
    action.sa_flags = SA_RESETHAND | SA_RESTART;
    sigaction(SIGINT, &action, &previous_);
  }
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption() {
    sigaction(SIGINT, &previous_, nullptr);
    asked_ = false;
  }

  static bool asked() { return asked_; }

 private:
  static inline std::atomic<bool> asked_ = false;
  struct sigaction previous_ {};
};

// Shows the reply as it is written, and returns all of it.
chat::Event stream_reply(Loaded& loaded, chat::Prompt prompt, const SamplingFlags& sampling,
                         std::optional<int> max_tokens) {
  chat::Generation generation(
      loaded.engine(), loaded.text(), {std::move(prompt)},
      {.sampling = sampling.over(loaded.text().defaults().sampling), .seed = sampling.seed, .max_tokens = max_tokens});
  chat::Event reply;
  bool reasoning = false;
  while (!generation.finished() && !Interruption::asked()) {
    for (chat::Event& event : generation.wait()) {
      for (const chat::Piece& piece : event.pieces) {
        if (std::exchange(reasoning, piece.kind == Kind::reasoning) && !reasoning) std::cerr << "\n\n";
        show(piece);
      }
      reply += std::move(event);
    }
  }
  print("\n");
  return reply;
}

// With libedit's keys and a history.
bool read_edited(std::string& line) {
  std::setlocale(LC_CTYPE, "C.UTF-8");  // in the C locale, libedit drops all but ASCII
  rl_outstream = stderr;
  rl_inhibit_completion = 1;  // a tab is text, not a request for file names
  const std::unique_ptr<char, decltype(&std::free)> text(readline("> "), std::free);
  if (!text) return false;
  line = text.get();
  if (!line.empty()) add_history(text.get());
  return true;
}

bool read_line(bool interactive, std::string& line) {
  if (interactive) std::cerr << "\n";
  if (interactive && isatty(STDERR_FILENO) != 0) return read_edited(line);
  if (interactive) std::cerr << "> ";
  return static_cast<bool>(std::getline(std::cin, line));
}

std::optional<std::string> read_message(bool interactive) {
  for (std::string line;;) {
    if (!read_line(interactive, line)) return std::nullopt;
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
  if (interactive) std::cerr << kChatKeys << "\n";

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
      if (utf8::valid_prefix(*line) < line->size())
        reject("", "the message is not UTF-8; check the terminal's encoding");
      std::optional<Interruption> interruption;
      if (interactive) interruption.emplace();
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
