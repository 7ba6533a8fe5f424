#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/dialect.h"

namespace sluice::server {

// What Anthropic's messages and OpenAI's responses share: one choice, written as a row of blocks that each open, grow
// and close.
class BlockWriter : public ReplyWriter {
 public:
  JsonText whole(const chat::Generation& generation, const std::vector<chat::Event>& choices) final;
  void stream(const chat::Generation& generation, const chat::Event& event, std::string& out) final;

 protected:
  struct Block {
    chat::Piece::Kind kind = chat::Piece::Kind::text;  // never `arguments`
    int index = 0;
    std::string id;
    std::string name;  // of a call
    std::string text;  // of a call: its arguments
    bool complete = false;
  };

  virtual void begin(const chat::Usage& usage, std::string& out) = 0;
  virtual void open(const Block& block, std::string& out) = 0;
  virtual void extend(const Block& block, std::string_view text, std::string& out) = 0;
  virtual void close(const Block& block, std::string& out) = 0;

  // The whole reply, once it has finished.
  virtual JsonText result(const chat::Usage& usage) const = 0;

  const std::vector<Block>& blocks() const { return blocks_; }
  const chat::Finish& finish() const { return finish_; }

 private:
  void close_last(bool complete, std::string& out);

  bool begun_ = false;
  std::vector<Block> blocks_;
  chat::Finish finish_;
};

}  // namespace sluice::server
