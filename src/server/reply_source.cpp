#include "server/reply_source.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace sluice::server {
namespace {

// Writing this many tokens or log probabilities takes about a millisecond, which other streams can wait.
constexpr int64_t kQuickTokens = 2048;

// A prompt comes back as ids or as text, both of which are far quicker to write than generated tokens.
constexpr int64_t kPromptTokensPerToken = 16;

}  // namespace

ReplySource::ReplySource(Job job, const Setting& setting, http::Wake wake)
    : generation_(setting.engine, setting.text, std::move(job.prompts), std::move(job.options), std::move(wake)),
      observer_(setting.metrics, generation_, setting.arrival),
      writer_(std::move(job.writer)),
      write_error_(setting.write_error),
      sums_(generation_.choices()),
      unwritten_(generation_.usage().prompt_tokens * generation_.options().n / kPromptTokensPerToken) {}

bool ReplySource::pull(http::Response& response) {
  try {
    write(response);
    return generation_.finished();
  } catch (const std::exception& error) {
    const int status = dynamic_cast<const BadRequest*>(&error) ? 400 : 500;
    if (status == 500) log::error("a reply failed: {}", error.what());
    if (response.streamed) {
      writer_->fail_stream(error.what(), response.body);
    } else {
      response.status = status;
      response.body = write_error_({status, error.what()}).text();
    }
    return true;
  }
}

bool ReplySource::busy() const { return unwritten_ + generation_.backlog() > kQuickTokens; }

void ReplySource::write(http::Response& response) {
  unwritten_ = response.streamed ? 0 : unwritten_ + generation_.backlog();
  for (chat::Event& event : generation_.poll()) {
    observer_.observe(event);
    if (response.streamed) {
      writer_->stream(generation_, event, response.body);
    } else {
      chat::Event& sum = sums_[event.choice];
      sum += std::move(event);
    }
  }
  if (!generation_.finished()) return;
  if (response.streamed) {
    writer_->end_stream(generation_, response.body);
  } else {
    response.body = writer_->whole(generation_, sums_).text();
  }
}

}  // namespace sluice::server
