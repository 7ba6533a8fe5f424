// What clients see when the device fails, which only a fake back end can be made to do.
#include <gmock/gmock.h>

#include <semaphore>

#include "engine/fake_backend.h"
#include "server/router.h"
#include "support/checkpoints.h"

namespace sluice::server {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;

// The response to a request during which the device fails.
http::Response failing(const std::string& path, const std::string& body) {
  test::FakeBackend backend;
  backend.on_submit = [steps = 0](const Step&) mutable {
    if (++steps == 4) fail("the device fell off the bus");
  };
  Engine engine(test::fake_model(), backend, {});
  // The fake knows few tokens, and this is one of them.
  const chat::TextModel text(test::bundled_checkpoint("qwen3-nvfp4a16"), {.chat_template = "{{ '1' }}"});
  const ServerOptions options;
  const Access access(options, true);
  Router router(options, access, engine, text);
  const http::Request health{.method = "GET", .path = "/health"};
  EXPECT_EQ(router.screen(health)->status, 200);

  std::counting_semaphore<> woken(0);
  const http::Request request{.method = "POST", .path = path, .body = body};
  http::Response response = router.handle(request, [&] { woken.release(); });
  while (response.source) {
    woken.acquire();
    if (response.source->pull(response)) response.source.reset();
  }
  EXPECT_EQ(router.screen(health)->status, 503);
  EXPECT_EQ(router.handle(request, {}).status, 500);
  return response;
}

TEST(EngineFailure, IsA500BeforeTheReplyHasBegun) {
  const http::Response response = failing("/v1/completions", R"({"prompt": [1]})");
  EXPECT_EQ(response.status, 500);
  EXPECT_THAT(response.body, AllOf(HasSubstr("InternalServerError"), HasSubstr("off the bus")));
}

TEST(EngineFailure, EndsAStreamInItsOwnDialect) {
  const std::string chat = R"({"stream": true, "input": "Hi", "messages": [{"role": "user", "content": "Hi"}]})";
  EXPECT_THAT(failing("/v1/chat/completions", chat).body, EndsWith("\"code\":500}}\n\ndata: [DONE]\n\n"));
  EXPECT_THAT(failing("/v1/messages", chat).body, AllOf(HasSubstr("event: error\n"), HasSubstr("api_error")));
  EXPECT_THAT(failing("/v1/responses", chat).body, AllOf(HasSubstr("event: response.failed\n"), HasSubstr("bus")));
}

}  // namespace
}  // namespace sluice::server
