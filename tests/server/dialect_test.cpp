// What the tiny trained models cannot be made to do: fail, or call a tool that they have never seen.
#include <gmock/gmock.h>

#include <semaphore>

#include "chat/reply_format.h"
#include "engine/fake_backend.h"
#include "server/router.h"
#include "support/checkpoints.h"

namespace sluice::server {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;

// Every conversation becomes one of the few tokens that the fake model knows.
const chat::TextModel& text() {
  static const chat::TextModel model(test::bundled_checkpoint("qwen3-nvfp4a16"),
                                     {.chat_template = "{{ '1' }}", .tool_call_parser = "hermes"});
  return model;
}

// The response to a request during which the device fails.
http::Response failing(const std::string& path, const std::string& body) {
  test::FakeBackend backend;
  backend.on_submit = [steps = 0](const Step&) mutable {
    if (++steps == 4) fail("the device fell off the bus");
  };
  Engine engine(test::fake_model(), backend, {});
  const ServerOptions options;
  const Access access(options, true);
  Router router(options, access, engine, text());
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

TEST(EngineFailure, EndsTheServerWithAnError) {
  test::FakeBackend backend;
  backend.on_submit = [](const Step&) { fail("the device fell off the bus"); };
  Engine engine(test::fake_model(), backend, {});
  engine.submit({.prompt = {1}}, [](const Update&) {});
  Server server({.port = 0});
  EXPECT_THAT([&] { server.run(engine, text()); }, ::testing::ThrowsMessage<Error>(HasSubstr("the engine has failed")));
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

TEST(Responses, CustomAndNamespacedToolsComeBackAsTheyWereDeclared) {
  const Field body = Field::parse(R"({"input": "Hi", "tools": [
      {"type": "custom", "name": "patch"},
      {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "ls"}]}]})");
  const Job job = read_response(body, {.text = text()});
  const chat::ReplyFormat& format = *job.prompts.front().format;
  EXPECT_THAT(format.find_tool("patch")->parameters, HasSubstr(R"("input":{"type":"string"})"));
  EXPECT_NE(format.find_tool("files__ls"), nullptr);

  const test::FakeBackend backend;
  Engine engine(test::fake_model(), backend, {});
  const chat::Generation generation(engine, text(), job.prompts, {.max_tokens = 1});
  using Kind = chat::Piece::Kind;
  const chat::Event reply{.pieces = {{Kind::call, "patch"},
                                     {Kind::arguments, R"({"input": "+a\n"})"},
                                     {Kind::call, "files__ls"},
                                     {Kind::arguments, "{}"}},
                          .finish = chat::Finish{chat::Finish::Reason::tool_calls}};
  std::string events;
  job.writer->stream(generation, reply, events);
  EXPECT_THAT(events, AllOf(HasSubstr(R"("delta":"+a\n","type":"response.custom_tool_call_input.delta")"),
                            HasSubstr(R"("name":"patch","type":"custom_tool_call","input":"+a\n"})"),
                            HasSubstr(R"("name":"ls","namespace":"files","type":"function_call","arguments":"{}"})")));
}

}  // namespace
}  // namespace sluice::server
