#include "cli/bench/http.h"

#include <boost/asio/connect.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

#include "cli/values.h"

namespace sluice::cli::bench {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;

constexpr size_t kReadBytes = size_t{16} << 10;
constexpr size_t kLongestMessage = 500;

tcp::socket connect(asio::io_context& io, const Endpoint& endpoint) {
  tcp::socket socket(io);
  boost::system::error_code error;
  const auto addresses = tcp::resolver(io).resolve(endpoint.host, endpoint.port, {}, error);
  if (!error) asio::connect(socket, addresses, error);
  if (error)
    throw ConnectionError(sluice::format("cannot reach {}:{}: {}", endpoint.host, endpoint.port, error.message()));
  socket.set_option(tcp::no_delay(true));
  return socket;
}

void send(tcp::socket& socket, const Endpoint& endpoint, const std::string& target, const std::string& body) {
  http::request<http::string_body> request(body.empty() ? http::verb::get : http::verb::post, target, 11, body);
  const bool ipv6 = endpoint.host.find(':') != std::string::npos;
  request.set(http::field::host, (ipv6 ? "[" + endpoint.host + "]" : endpoint.host) + ":" + endpoint.port);
  request.set(http::field::content_type, "application/json");
  if (!endpoint.api_key.empty()) request.set(http::field::authorization, "Bearer " + endpoint.api_key);
  request.prepare_payload();
  http::write(socket, request);
}

void read_reply(tcp::socket& socket, const std::string& target, const std::function<bool(std::string_view)>& receive) {
  boost::beast::flat_buffer buffer;
  buffer.reserve(kReadBytes);
  http::response_parser<http::buffer_body> parser;
  parser.body_limit(std::numeric_limits<uint64_t>::max());
  http::read_header(socket, buffer, parser);
  const unsigned status = parser.get().result_int();

  std::string message;
  std::array<char, kReadBytes> bytes;
  while (!parser.is_done() && message.size() < kLongestMessage) {
    parser.get().body() = {.data = bytes.data(), .size = bytes.size()};
    boost::system::error_code error;
    http::read_some(socket, buffer, parser, error);
    if (error && error != http::error::need_buffer) throw boost::system::system_error(error);
    const std::string_view piece(bytes.data(), bytes.size() - parser.get().body().size);
    if (status != 200) {
      message += piece;
    } else if (!receive(piece)) {
      return;
    }
  }
  std::ranges::replace_if(
      message, [](unsigned char c) { return c < ' '; }, ' ');
  if (status != 200) fail("the server answered {} with {}: {}", target, status, message.substr(0, kLongestMessage));
}

}  // namespace

Endpoint parse_url(const std::string& url) {
  constexpr std::string_view kScheme = "http://";
  if (!url.starts_with(kScheme)) fail("--url must begin with http://, as in http://127.0.0.1:8000; got '{}'", url);
  const size_t slash = std::min(url.find('/', kScheme.size()), url.size());
  Endpoint endpoint{
      .host = url.substr(kScheme.size(), slash - kScheme.size()), .port = "80", .root = url.substr(slash)};
  if (const size_t colon = endpoint.host.find_last_of(":]");
      colon != std::string::npos && endpoint.host[colon] == ':') {
    endpoint.port = std::to_string(parse_count("the port of --url", endpoint.host.substr(colon + 1), {.most = 65535}));
    endpoint.host.erase(colon);
  }
  std::erase_if(endpoint.host, [](char c) { return c == '[' || c == ']'; });
  if (endpoint.host.empty()) fail("--url '{}' names no host", url);
  for (const std::string_view suffix : {"/", "/v1"}) {
    if (endpoint.root.ends_with(suffix)) endpoint.root.erase(endpoint.root.size() - suffix.size());
  }
  return endpoint;
}

void exchange(const Endpoint& endpoint, std::string_view path, const std::string& body,
              const std::function<bool(std::string_view)>& receive) {
  asio::io_context io(1);
  tcp::socket socket = connect(io, endpoint);
  const std::string target = endpoint.root + std::string(path);
  try {
    send(socket, endpoint, target, body);
    read_reply(socket, target, receive);
  } catch (const boost::system::system_error& error) {
    throw ConnectionError(sluice::format("the connection broke during {}: {}", target, error.code().message()));
  }
}

struct ReservedPort::Socket {
  asio::io_context io{1};
  tcp::socket socket{io, tcp::v4()};
};

ReservedPort::ReservedPort() : socket_(std::make_unique<Socket>()) {
  socket_->socket.set_option(tcp::socket::reuse_address(true));
  socket_->socket.bind({asio::ip::address_v4::loopback(), 0});
}

ReservedPort::~ReservedPort() = default;

int ReservedPort::number() const { return socket_->socket.local_endpoint().port(); }

}  // namespace sluice::cli::bench
