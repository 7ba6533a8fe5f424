#pragma once

#include <chrono>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::fleet {

// A socket of ZeroMQ, which is loaded on first use. One thread uses it at a time. No call but `receive` waits: a peer
// that falls `backlog` messages behind loses the next.
class ZmqSocket {
 public:
  enum class Kind { publisher = 1, router = 6 };

  ZmqSocket(Kind kind, int backlog);

  // Returns the endpoint, with the port that it got for a `*`.
  std::string bind(const std::string& endpoint);
  void connect(const std::string& endpoint);

  void send(std::initializer_list<std::string_view> frames);

  // The frames of a message, or none if none comes in time.
  std::vector<std::string> receive(std::chrono::milliseconds timeout);

 private:
  template <typename T>
  void set(int option, T value);

  std::unique_ptr<void, int (*)(void*)> handle_;
};

}  // namespace sluice::fleet
