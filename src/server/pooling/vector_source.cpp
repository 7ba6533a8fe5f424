#include "server/pooling/vector_source.h"

#include <utility>

#include "base/log.h"

namespace sluice::server {

VectorSource::VectorSource(VectorJob job, Engine& engine, Metrics& metrics, Metrics::Clock::time_point arrival,
                           http::Wake wake)
    : slow_to_write_(job.inputs.size() > 1 || job.options.per_token),
      vectors_(engine, std::move(job.inputs), job.options, std::move(wake)),
      observer_(metrics, vectors_, arrival),
      write_(std::move(job.write)) {}

bool VectorSource::pull(http::Response& response) {
  if (!vectors_.finished()) return false;
  try {
    std::vector<chat::Vectors::Result> results = vectors_.take();
    observer_.observe(results);
    response.body = write_(results, vectors_.tokens()).text();
  } catch (const std::exception& error) {
    log::error("a reply failed: {}", error.what());
    response.status = 500;
    response.body = openai_error({.message = error.what()}).text();
  }
  return true;
}

}  // namespace sluice::server
