// The transport's limits, with times short enough to test. tests/clients covers the rest through the real program.
#include "server/http.h"

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>

namespace sluice::http {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;

class Client {
 public:
  Client(int port, std::string_view request) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    const timeval patience{.tv_sec = 20};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    write(request);
  }
  ~Client() { close(socket_); }

  void write(std::string_view text) const {
    EXPECT_EQ(send(socket_, text.data(), text.size(), MSG_NOSIGNAL), text.size());
  }

  // Reads until `wanted` has come, or the server closes.
  std::string read(std::string_view wanted = "never") const {
    std::string text;
    std::array<char, 4096> bytes{};
    while (text.find(wanted) == std::string::npos) {
      const ssize_t count = recv(socket_, bytes.data(), bytes.size(), 0);
      EXPECT_GE(count, 0) << "after: " << text;
      if (count <= 0) break;
      text.append(bytes.data(), count);
    }
    return text;
  }

 private:
  int socket_;
};

// Never ends. If it floods, it always has more to send.
class Endless final : public Source {
 public:
  Endless(Wake wake, bool floods, std::promise<void>& destroyed) : wake_(std::move(wake)), destroyed_(destroyed) {
    if (floods) wake_();
  }
  ~Endless() override { destroyed_.set_value(); }

  bool pull(Response& response) override {
    response.body.assign(1 << 16, 'x');
    wake_();
    return false;
  }
  bool busy() const override { return false; }

 private:
  Wake wake_;
  std::promise<void>& destroyed_;
};

std::string post(const std::string& path, const std::string& body = "", const std::string& headers = "") {
  return "POST " + path + " HTTP/1.1\r\n" + headers + "Content-Length: " + std::to_string(body.size()) + "\r\n\r\n" +
         body;
}

class Http : public ::testing::Test, public Handler {
 protected:
  void start(const Limits& limits) {
    server_.emplace("127.0.0.1", 0, limits);
    running_ = std::async(std::launch::async, [this] { server_->run(*this); });
    client(post("/echo", "up")).read("up");
  }

  void TearDown() override {
    if (running_.wait_for(0s) == std::future_status::timeout) std::raise(SIGTERM);
    running_.get();
  }

  Client client(std::string_view request) const { return {server_->port(), request}; }
  bool source_is_destroyed() { return destroyed_.get_future().wait_for(20s) == std::future_status::ready; }

  std::optional<Response> screen(const Request&) override { return std::nullopt; }
  Response refuse(const Request&, int status, const std::string& reason) override {
    return {.status = status, .body = reason};
  }

  Response handle(const Request& request, Wake wake) override {
    if (request.path == "/slow") released_.get_future().wait();
    if (request.path == "/echo" || request.path == "/slow") return {.body = request.body};
    started_.set_value();
    return {.source = std::make_unique<Endless>(wake, request.path == "/flood", destroyed_),
            .streamed = request.path != "/whole"};
  }

  std::promise<void> started_, released_, destroyed_;
  std::optional<Server> server_;
  std::future<void> running_;
};

TEST_F(Http, ReadsRequestsInEveryFraming) {
  start({});
  EXPECT_THAT(client(post("/echo?a=b", "one") + post("/echo", "two")).read("two"),
              HasSubstr("\r\n\r\noneHTTP/1.1 200"));
  EXPECT_THAT(client("POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
                     "2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")
                  .read(),
              EndsWith("\r\n\r\nabc"));
  EXPECT_THAT(client("POST /echo HTTP/1.0\r\nContent-Length: 3\r\n\r\nold").read(), EndsWith("\r\n\r\nold"));
  EXPECT_THAT(client(post("/echo", std::string(1 << 20, 'x') + "end")).read("end"), HasSubstr("Length: 1048579"));

  const Client asking = client("POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n");
  EXPECT_EQ(asking.read("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  asking.write("late");
  EXPECT_THAT(asking.read("late"), StartsWith("HTTP/1.1 200"));
}

TEST_F(Http, RefusesWhatIsTooLargeOrMalformed) {
  start({.head_bytes = 1024, .body_bytes = 1024});
  const std::string large(1 << 20, 'x');
  const std::string chunked = "POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
  EXPECT_THAT(client(post("/echo", large)).read(), AllOf(StartsWith("HTTP/1.1 413"), HasSubstr("1.00 KiB")));
  EXPECT_THAT(client(chunked + "100000\r\n" + large).read(), StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(client(post("/echo", "", "Padding: " + large + "\r\n")).read(), StartsWith("HTTP/1.1 431"));
  EXPECT_THAT(client(chunked + "1;" + large).read(), StartsWith("HTTP/1.1 431"));
  EXPECT_THAT(client("hello\r\n\r\n").read(), StartsWith("HTTP/1.1 400"));
}

TEST_F(Http, DropsAClientThatStopsSending) {
  start({.read = 200ms});
  EXPECT_EQ(client("POST /echo HTTP/1.1\r\n").read(), "");
  EXPECT_EQ(client("POST /echo HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf").read(), "");
}

TEST_F(Http, DropsAClientThatStopsReading) {
  start({.write = 50ms});
  const Client stalled = client(post("/flood"));
  EXPECT_TRUE(source_is_destroyed());
}

TEST_F(Http, NoticesAClientThatLeavesBeforeAnyResponse) {
  start({});
  {
    const Client leaving = client(post("/whole"));
    started_.get_future().wait();
  }
  EXPECT_TRUE(source_is_destroyed());
}

TEST_F(Http, ASlowHandlerHoldsUpNoStream) {
  start({.heartbeat = 5ms});
  const Client slow = client(post("/slow", "done"));
  EXPECT_THAT(client(post("/silent")).read("keep-alive\n\n\r\ne\r\n: keep-alive"), HasSubstr("chunked"));
  released_.set_value();
  EXPECT_THAT(slow.read("done"), StartsWith("HTTP/1.1 200"));
}

TEST_F(Http, EndsWhatStillRunsWhenDrainingTimesOut) {
  start({.drain = 20ms});
  const Client waiting = client(post("/whole"));
  started_.get_future().wait();
  std::raise(SIGINT);
  EXPECT_EQ(waiting.read(), "");
  EXPECT_EQ(running_.wait_for(20s), std::future_status::ready);
}

}  // namespace
}  // namespace sluice::http
