#include "fleet/zmq.h"

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/error.h"
#include "base/library.h"

namespace sluice::fleet {
namespace {

// The part of ZeroMQ's binary interface, version 5, that Sluice uses.
struct Zmq {
  enum Option {
    has_more = 13,
    linger = 17,
    longest_message = 22,
    send_backlog = 23,
    receive_timeout = 27,
    last_endpoint = 32,
    ipv6 = 42
  };
  enum Flag { no_wait = 1, more = 2 };

  Library library{"libzmq.so.5", "KV events need ZeroMQ: apt install libzmq5"};
  void* (*make_context)() = library["zmq_ctx_new"];
  void* (*open)(void*, int) = library["zmq_socket"];
  int (*close)(void*) = library["zmq_close"];
  int (*set)(void*, int, const void*, size_t) = library["zmq_setsockopt"];
  int (*get)(void*, int, void*, size_t*) = library["zmq_getsockopt"];
  int (*bind)(void*, const char*) = library["zmq_bind"];
  int (*connect)(void*, const char*) = library["zmq_connect"];
  int (*send)(void*, const void*, size_t, int) = library["zmq_send"];
  int (*receive)(void*, void*, size_t, int) = library["zmq_recv"];
  const char* (*describe)(int) = library["zmq_strerror"];
  void* context = make_context();
};

const Zmq& zmq() {
  static const Zmq loaded;
  return loaded;
}

// Peers send only subscriptions and sequence numbers.
constexpr int64_t kLongestFrame = 4096;

}  // namespace

template <typename T>
void ZmqSocket::set(int option, T value) {
  zmq().set(handle_.get(), option, &value, sizeof value);
}

ZmqSocket::ZmqSocket(Kind kind, int backlog) : handle_(zmq().open(zmq().context, static_cast<int>(kind)), zmq().close) {
  if (!handle_) fail("cannot open a ZeroMQ socket: {}", zmq().describe(errno));
  set(Zmq::linger, 0);
  set(Zmq::send_backlog, backlog);
  set(Zmq::longest_message, kLongestFrame);
}

std::string ZmqSocket::bind(const std::string& endpoint) {
  set(Zmq::ipv6, int{endpoint.find('[') != std::string::npos});
  if (zmq().bind(handle_.get(), endpoint.c_str()) != 0)
    fail("cannot listen at {}: {}", endpoint, zmq().describe(errno));
  std::array<char, 1024> bound{};
  size_t size = bound.size();
  zmq().get(handle_.get(), Zmq::last_endpoint, bound.data(), &size);
  return bound.data();
}

void ZmqSocket::connect(const std::string& endpoint) {
  if (zmq().connect(handle_.get(), endpoint.c_str()) != 0) {
    fail("cannot connect to {}: {}", endpoint, zmq().describe(errno));
  }
}

void ZmqSocket::send(std::initializer_list<std::string_view> frames) {
  size_t left = frames.size();
  for (const std::string_view frame : frames) {
    const int flags = --left > 0 ? Zmq::no_wait | Zmq::more : Zmq::no_wait;
    while (zmq().send(handle_.get(), frame.data(), frame.size(), flags) < 0 && errno == EINTR) {
    }
  }
}

std::vector<std::string> ZmqSocket::receive(std::chrono::milliseconds timeout) {
  set(Zmq::receive_timeout, static_cast<int>(timeout.count()));
  std::vector<std::string> frames;
  std::array<char, kLongestFrame> frame;
  for (int more = 1; more != 0;) {
    const int bytes = zmq().receive(handle_.get(), frame.data(), frame.size(), 0);
    if (bytes < 0) return {};
    frames.emplace_back(frame.data(), std::min<size_t>(bytes, frame.size()));
    size_t size = sizeof more;
    zmq().get(handle_.get(), Zmq::has_more, &more, &size);
  }
  return frames;
}

}  // namespace sluice::fleet
