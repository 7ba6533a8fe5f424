// The only file that includes Beast and Asio, which are slow to compile.
#include "server/http.h"

// Asio 1.74 does not notice that clang 14 has standard coroutines.
#define BOOST_ASIO_HAS_CO_AWAIT 1
#define BOOST_ASIO_HAS_STD_COROUTINE 1

#include <sys/resource.h>

#include <algorithm>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <csignal>
#include <unordered_set>

#include "base/ascii.h"
#include "base/error.h"
#include "base/format.h"
#include "base/log.h"

namespace sluice::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
using asio::awaitable;
using asio::use_awaitable;
using asio::ip::tcp;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;
using Parser = beast::http::request_parser<beast::http::string_body>;

constexpr int kWorkers = 4;
constexpr size_t kSmallRead = 4 << 10;
constexpr size_t kLargeRead = 256 << 10;

// Unwinds a connection whose client has left or stalled.
struct Disconnected {};

class Connection;

struct Shared {
  Limits limits;
  std::shared_ptr<SSL_CTX> certificate;  // null without TLS
  Handler* handler = nullptr;
  asio::thread_pool workers{kWorkers};
  std::unordered_set<Connection*> connections;
  bool draining = false;
};

Request read_head(const Parser& parser) {
  const auto& message = parser.get();
  const auto target = message.target();
  Request request{.method = message.method() == beast::http::verb::head ? "GET" : std::string(message.method_string()),
                  .path = std::string(target.substr(0, target.find('?')))};
  if (request.path.size() < target.size()) request.query = std::string(target.substr(request.path.size() + 1));
  for (const auto& field : message) {
    request.headers.emplace_back(lower_case(std::string(field.name_string())), std::string(field.value()));
  }
  return request;
}

std::string write_head(const Response& response, std::string_view framing, bool keep_alive) {
  const auto reason = beast::http::obsolete_reason(static_cast<beast::http::status>(response.status));
  std::string head =
      sluice::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: {}\r\n{}", response.status, std::string(reason),
                     response.content_type, keep_alive ? "keep-alive" : "close", framing);
  for (const auto& [name, value] : response.headers) head += sluice::format("{}: {}\r\n", name, value);
  return head + "\r\n";
}

awaitable<void> call(const std::function<void()>& work) {
  work();
  co_return;
}

// Serves one client. Its socket never blocks: the coroutine tries an operation, and only if that cannot go on does it
// sleep on the timer, which the socket, a Wake and the server all ring. So a streamed token costs one system call.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, Shared& shared)
      : shared_(shared), socket_(std::move(socket)), timer_(socket_.get_executor()) {
    if (shared_.certificate) tls_.emplace(*shared_.certificate);
    shared_.connections.insert(this);
  }

  static awaitable<void> run(std::shared_ptr<Connection> connection) {
    const std::shared_ptr<Connection> self = std::move(connection);
    try {
      self->socket_.set_option(tcp::no_delay(true));
      self->socket_.non_blocking(true);
      for (bool again = true; again;) again = co_await self->serve_request();
      co_await self->linger();
    } catch (const Disconnected&) {
      log::debug("a client left");
    } catch (const std::exception& error) {
      log::warning("a connection failed: {}", error.what());
    }
    self->close();
    self->shared_.connections.erase(self.get());
  }

  bool idle() const { return idle_; }

  void close() {
    error_code ignored;
    socket_.close(ignored);
    timer_.cancel();
  }

 private:
  // Returns whether the connection can take another request.
  awaitable<bool> serve_request() {
    Parser parser;
    parser.header_limit(shared_.limits.head_bytes);
    parser.body_limit(shared_.limits.body_bytes);
    Response response = co_await answer(parser);
    buffer_.shrink_to_fit();

    const bool chunked = parser.get().version() > 10;
    bool keep_alive = parser.is_done() && parser.keep_alive();
    if (response.streamed) {
      keep_alive = keep_alive && chunked;
      co_await send_stream(response, chunked, keep_alive);
    } else {
      while (response.source) co_await pull(response, Clock::time_point::max());
      std::string text = write_head(response, sluice::format("Content-Length: {}\r\n", response.body.size()),
                                    keep_alive && !shared_.draining);
      if (parser.get().method() != beast::http::verb::head) text += response.body;
      co_await send(text);
    }
    co_return keep_alive && !shared_.draining;
  }

  awaitable<Response> answer(Parser& parser) {
    Handler& handler = *shared_.handler;
    idle_ = true;
    error_code error = co_await parse(parser, /*head_only=*/true);
    idle_ = false;
    Request request = read_head(parser);
    if (!error) {
      if (std::optional<Response> response = handler.screen(request)) co_return std::move(*response);
      if (lower_case(request.header("expect")) == "100-continue") co_await send("HTTP/1.1 100 Continue\r\n\r\n");
      error = co_await parse(parser, /*head_only=*/false);
    }
    if (error) co_return refusal(request, error);

    request.body = std::move(parser.get().body());
    Response response;
    const std::function<void()> work = [&, wake = make_wake()] { response = handler.handle(request, wake); };
    co_await on(shared_.workers, work);
    while (response.later) {
      co_await woken(response.later_by);
      const std::function<void()> rest = [&, later = std::move(response.later)] { response = later(); };
      co_await on(shared_.workers, rest);
    }
    co_return response;
  }

  Response refusal(const Request& request, error_code error) const {
    const Limits& limits = shared_.limits;
    Handler& handler = *shared_.handler;
    if (error == beast::http::error::body_limit) {
      return handler.refuse(request, 413, sluice::format("the body is larger than {}", human_bytes(limits.body_bytes)));
    }
    if (error == beast::http::error::header_limit) {
      return handler.refuse(request, 431,
                            sluice::format("the headers are larger than {}", human_bytes(limits.head_bytes)));
    }
    return handler.refuse(request, 400, sluice::format("the request is not valid HTTP: {}", error.message()));
  }

  awaitable<error_code> parse(Parser& parser, bool head_only) {
    const Clock::time_point deadline = Clock::now() + shared_.limits.read;
    while (!(head_only ? parser.is_header_done() : parser.is_done())) {
      error_code error = beast::http::error::need_more;
      if (buffer_.size() > 0) buffer_.consume(parser.put(buffer_.data(), error));
      if (error != beast::http::error::need_more) {
        if (error) co_return error;
      } else if (buffer_.size() > shared_.limits.head_bytes) {
        co_return beast::http::error::header_limit;  // Beast does not bound a chunk's header or the trailer
      } else {
        co_await receive(head_only ? kSmallRead : kLargeRead, deadline);
      }
    }
    co_return error_code();
  }

  awaitable<void> send_stream(Response& response, bool chunked, bool keep_alive) {
    std::string text = write_head(response, chunked ? "Transfer-Encoding: chunked\r\n" : "", keep_alive);
    co_await send(text);
    while (response.source) {
      const bool pulled = co_await pull(response, Clock::now() + shared_.limits.heartbeat);
      text = pulled ? std::exchange(response.body, {}) : ": keep-alive\n\n";
      if (chunked && !text.empty()) text = sluice::format("{:x}\r\n{}\r\n", text.size(), text);
      if (chunked && !response.source) text += "0\r\n\r\n";
      co_await send(text);
    }
  }

  // Waits for a Wake. Returns false if `deadline` came first.
  awaitable<bool> woken(Clock::time_point deadline) {
    while (!std::exchange(woken_, false)) {
      // Reading is how a client's leaving shows. What it sends meanwhile is its next request.
      if (!watching_reads_ && try_receive(kSmallRead) && buffer_.size() > kLargeRead) throw Disconnected();
      watch(tcp::socket::wait_read, watching_reads_);
      const bool rung = co_await sleep(deadline);
      if (!rung) co_return false;
    }
    co_return true;
  }

  // Waits for a Wake and pulls. Returns false if `deadline` came first.
  awaitable<bool> pull(Response& response, Clock::time_point deadline) {
    const bool in_time = co_await woken(deadline);
    if (!in_time) co_return false;
    const std::function<void()> work = [&] {
      if (response.source->pull(response)) response.source.reset();
    };
    if (response.source->busy()) {
      co_await on(shared_.workers, work);
    } else {
      work();
    }
    co_return true;
  }

  // Closing with unread input would reset the connection, and the client could lose the response.
  awaitable<void> linger() {
    if (tls_) tls_->close();
    co_await send({});
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
    idle_ = true;
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
    while (!shared_.draining) {
      buffer_.clear();
      co_await receive(kLargeRead, deadline);
    }
  }

  // Always sleeps before it reads, so that a fast sender takes turns with everyone else.
  awaitable<void> receive(size_t most, Clock::time_point deadline) {
    do {
      watch(tcp::socket::wait_read, watching_reads_);
      const bool rung = co_await sleep(deadline);
      if (!rung) throw Disconnected();
    } while (!try_receive(most));
    if (tls_) co_await send({});  // the handshake's answers
  }

  bool try_receive(size_t most) {
    error_code error;
    const asio::mutable_buffer space = buffer_.prepare(most);
    size_t size = socket_.read_some(space, error);
    if (error == asio::error::would_block) return false;
    if (error) throw Disconnected();
    if (tls_) {
      const std::optional<std::string> text = tls_->decrypt({static_cast<const char*>(space.data()), size});
      if (!text) throw Disconnected();
      size = asio::buffer_copy(buffer_.prepare(text->size()), asio::buffer(*text));
    }
    buffer_.commit(size);
    return true;
  }

  awaitable<void> send(std::string_view text) {
    std::string records;
    if (tls_) {
      tls_->encrypt(text);
      text = records = tls_->take_output();
    }
    while (!text.empty()) {
      error_code error;
      text.remove_prefix(socket_.write_some(asio::buffer(text.data(), text.size()), error));
      if (error && error != asio::error::would_block) throw Disconnected();
      if (text.empty()) break;
      watch(tcp::socket::wait_write, watching_writes_);
      const Clock::time_point deadline = Clock::now() + shared_.limits.write;
      while (watching_writes_) {
        const bool rung = co_await sleep(deadline);
        if (!rung) throw Disconnected();
      }
    }
  }

  // Rings once the socket is ready. `watching` is true until then.
  void watch(tcp::socket::wait_type readiness, bool& watching) {
    if (std::exchange(watching, true)) return;
    socket_.async_wait(readiness, [self = shared_from_this(), &watching](error_code) {
      watching = false;
      self->timer_.cancel();
    });
  }

  // Returns true if it was rung before `deadline`.
  awaitable<bool> sleep(Clock::time_point deadline) {
    if (!socket_.is_open()) throw Disconnected();
    error_code ignored;
    timer_.expires_at(deadline);
    co_await timer_.async_wait(asio::redirect_error(use_awaitable, ignored));
    co_return Clock::now() < deadline;
  }

  Wake make_wake() {
    return [weak = weak_from_this(), executor = socket_.get_executor()] {
      asio::post(executor, [weak] {
        if (const auto self = weak.lock()) {
          self->woken_ = true;
          self->timer_.cancel();
        }
      });
    };
  }

  static awaitable<void> on(asio::thread_pool& threads, const std::function<void()>& work) {
    return asio::co_spawn(threads, call(work), use_awaitable);
  }

  Shared& shared_;
  tcp::socket socket_;
  asio::steady_timer timer_;
  std::optional<TlsSession> tls_;
  beast::flat_buffer buffer_;
  bool idle_ = true;  // no request is under way
  bool woken_ = false;
  bool watching_reads_ = false;
  bool watching_writes_ = false;
};

// The usual soft limit of 1,024 files would also be the limit on clients.
void allow_many_sockets() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

std::string_view Request::header(std::string_view name) const {
  const auto found = std::ranges::find(headers, name, &Headers::value_type::first);
  return found == headers.end() ? std::string_view() : found->second;
}

class Server::Impl {
 public:
  Impl(const std::string& host, int port, const Limits& limits, const TlsOptions& tls)
      : shared_{limits, load_certificate(tls)} {
    if (port < 0 || port > UINT16_MAX) fail("--port must be from 0 to {}, not {}", UINT16_MAX, port);
    try {
      const auto found = tcp::resolver(io_).resolve(host, std::to_string(port), tcp::resolver::passive);
      acceptor_ = tcp::acceptor(io_, found.begin()->endpoint());
      endpoint_ = acceptor_.local_endpoint();
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {} port {}: {}. Choose another --host or --port.", host, port, error.code().message());
    }
    allow_many_sockets();
  }

  const tcp::endpoint& endpoint() const { return endpoint_; }
  const char* scheme() const { return shared_.certificate ? "https" : "http"; }

  void run(Handler& handler) {
    shared_.handler = &handler;
    asio::signal_set signals(io_, SIGINT, SIGTERM);
    asio::co_spawn(io_, accept(), asio::detached);
    asio::co_spawn(io_, shut_down(signals), asio::detached);
    io_.run();
    shared_.workers.join();
  }

 private:
  awaitable<void> accept() {
    while (acceptor_.is_open()) {
      error_code error;
      tcp::socket socket = co_await acceptor_.async_accept(asio::redirect_error(use_awaitable, error));
      if (!acceptor_.is_open()) break;
      if (error) {
        log::warning("cannot accept a connection: {}", error.message());
        co_await pause(std::chrono::milliseconds(250));
      } else {
        asio::co_spawn(io_, Connection::run(std::make_shared<Connection>(std::move(socket), shared_)), asio::detached);
      }
    }
  }

  awaitable<void> shut_down(asio::signal_set& signals) {
    co_await signals.async_wait(use_awaitable);
    shared_.draining = true;
    acceptor_.close();
    int running = 0;
    for (Connection* connection : shared_.connections) {
      if (connection->idle()) {
        connection->close();
      } else {
        ++running;
      }
    }
    if (running > 0) log::info("Waiting for {} running requests. Signal again to end them now.", running);

    deadline_ = Clock::now() + shared_.limits.drain;
    signals.async_wait([this](error_code, int) { deadline_ = Clock::now(); });
    while (!shared_.connections.empty() && Clock::now() < deadline_) co_await pause(std::chrono::milliseconds(10));
    for (Connection* connection : shared_.connections) connection->close();
    signals.cancel();
  }

  awaitable<void> pause(std::chrono::milliseconds duration) {
    asio::steady_timer timer(io_, duration);
    co_await timer.async_wait(use_awaitable);
  }

  asio::io_context io_{1};
  tcp::acceptor acceptor_{io_};
  tcp::endpoint endpoint_;
  Shared shared_;
  Clock::time_point deadline_;
};

Server::Server(const std::string& host, int port, const Limits& limits, const TlsOptions& tls)
    : impl_(std::make_unique<Impl>(host, port, limits, tls)) {}

Server::~Server() = default;

int Server::port() const { return impl_->endpoint().port(); }

std::string Server::url() const {
  const asio::ip::address address = impl_->endpoint().address();
  return sluice::format("{}://{}:{}", impl_->scheme(),
                        address.is_v6() ? "[" + address.to_string() + "]" : address.to_string(), port());
}

bool Server::on_loopback() const { return impl_->endpoint().address().is_loopback(); }

void Server::run(Handler& handler) { impl_->run(handler); }

}  // namespace sluice::http
