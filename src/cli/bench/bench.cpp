#include <algorithm>
#include <thread>

#include "base/json.h"
#include "checkpoint/config.h"
#include "cli/bench/child.h"
#include "cli/bench/measures.h"
#include "cli/bench/profile.h"
#include "cli/output.h"

namespace sluice::cli {
namespace bench {
namespace {

// No vocabulary in common use is smaller.
constexpr int kSmallestVocabulary = 32000;

// Text appears as each measure ends, so that a run cut short still tells something. JSON comes whole at the end.
class Report {
 public:
  explicit Report(bool json) : json_(json) {}

  void add(const Result& result) {
    Json& entry = entries_[result.measure] = {{"value", result.value}, {"unit", result.unit}};
    std::string line = sluice::format("{:<14}{:>10.3f} {:<9}", result.measure, result.value, result.unit);
    for (const auto& [name, value] : result.details) {
      entry[name] = value;
      line += sluice::format("  {} {:.1f}", name, value);
    }
    if (!json_) print(line.substr(0, line.find_last_not_of(' ') + 1) + "\n");
  }

  void add(const Measure& measure, const Profile& profile) {
    const Cost& total = profile.plan.total;
    Json& entry = entries_[measure.name] = {{"wall_ms", 1e3 * profile.wall_seconds},
                                            {"bound_ms", 1e3 * total.bound_seconds},
                                            {"launches_ms", 1e3 * total.seconds},
                                            {"context", profile.context}};
    std::vector<TableRow> rows{{"op", "kernel", "count", "us", "bytes", "of bound", "of step"}};
    for (const Fold& fold : profile.plan.folds) {
      const Cost& cost = fold.cost;
      const double micros = 1e6 * cost.seconds / cost.launches;
      entry["launches"].push_back({{"op", fold.op},
                                   {"kernel", fold.first.kernel},
                                   {"count", cost.launches},
                                   {"us", micros},
                                   {"bytes", cost.bytes() / cost.launches},
                                   {"bound_us", 1e6 * cost.bound_seconds / cost.launches}});
      rows.push_back({fold.op, fold.first.kernel, std::to_string(cost.launches), sluice::format("{:.1f}", micros),
                      human_bytes(cost.bytes() / cost.launches), percent(cost.bound_seconds, cost.seconds),
                      percent(cost.seconds, total.seconds)});
    }
    if (json_) return;
    std::string title = sluice::format("{}: {:.3f} ms", measure.name, 1e3 * profile.wall_seconds);
    if (total.bound_seconds > 0) {
      title += sluice::format(", bound {:.3f} ms ({})", 1e3 * total.bound_seconds,
                              percent(total.bound_seconds, profile.wall_seconds));
    }
    print(sluice::format("{}; {} launches add up to {:.3f} ms at context {}\n{}\n", title, total.launches,
                         1e3 * total.seconds, profile.context, tabulate("llrrrrr", rows)));
  }

  void finish() const {
    if (json_) print(to_text(entries_, 2) + "\n");
  }

 private:
  static std::string percent(double part, double whole) {
    return part > 0 && whole > 0 ? sluice::format("{:.1f}%", 100 * part / whole) : "-";
  }

  bool json_;
  Json entries_;
};

bool asks_for(const std::vector<Measure>& measures, Measure::Kind kind) {
  return std::ranges::count(measures, kind, &Measure::kind) > 0;
}

void profile(const Bench& command, const std::vector<Measure>& measures, Report& report) {
  if (!command.url.empty()) fail("--profile loads the model itself, so it takes no --url");
  for (const Measure::Kind kind : {Measure::Kind::agent, Measure::Kind::serve, Measure::Kind::start}) {
    if (asks_for(measures, kind)) fail("--profile takes only decode-N and prefill-N");
  }
  Profiler profiler(command, measures);
  for (const Measure& measure : measures) report.add(measure, profiler.run(measure));
}

void take_measures(const Bench& command, const std::vector<Measure>& measures, const Client& client, Prompts& prompts,
                   Report& report) {
  for (const Measure& measure : measures) {
    if (measure.kind != Measure::Kind::start) report.add(take_measure(measure, command, client, prompts));
  }
}

void measure_other_server(const Bench& command, const std::vector<Measure>& measures, Report& report) {
  if (asks_for(measures, Measure::Kind::start))
    fail("`start` needs a server of our own: give a MODEL instead of --url");
  if (!command.serve_flags.empty()) fail("{} cannot change the server at --url", command.serve_flags.front());
  Endpoint endpoint = parse_url(command.url);
  endpoint.api_key = command.api_key;
  Prompts prompts(command.vocab_size.value_or(kSmallestVocabulary), command.sampling.seed);
  take_measures(command, measures, Client(endpoint, command.model.model, command.sampling), prompts, report);
}

// The server takes its port at once, and a request then waits in its queue for the model.
Clock::time_point first_token(Child& server, const Client& client, const std::vector<Token>& prompt) {
  while (server.running()) {
    try {
      return client.complete(prompt, 1).arrivals.front().time;
    } catch (const ConnectionError&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  fail("the server ended before its first token");
}

void measure_own_server(const Bench& command, const std::vector<Measure>& measures, Report& report) {
  const std::filesystem::path folder = model_folder(command.model);  // a download is no part of the start
  const int vocab_size = text_config(Config(folder / "config.json", command.model.hf_overrides)).size("vocab_size");
  Prompts prompts(command.vocab_size.value_or(vocab_size), command.sampling.seed);

  const ReservedPort port;
  const Endpoint endpoint{.host = "127.0.0.1", .port = std::to_string(port.number()), .api_key = command.api_key};
  std::vector<std::string> arguments{"serve", "--model", folder, "--host", endpoint.host, "--port", endpoint.port};
  arguments.insert(arguments.end(), command.serve_flags.begin(), command.serve_flags.end());
  if (!exists(folder / "tokenizer.json")) arguments.emplace_back("--skip-tokenizer-init");

  const Client client(endpoint, folder, command.sampling);
  const Clock::time_point launch = Clock::now();
  Child server(arguments);
  report.add({"start", seconds_between(launch, first_token(server, client, prompts.next(8))), "s"});
  take_measures(command, measures, client, prompts, report);
}

}  // namespace
}  // namespace bench

void run(const Bench& command) {
  const std::vector<bench::Measure> measures = bench::parse_measures(command.measures);
  bench::Report report(command.json);
  if (command.profile) {
    bench::profile(command, measures, report);
  } else if (command.url.empty()) {
    bench::measure_own_server(command, measures, report);
  } else {
    bench::measure_other_server(command, measures, report);
  }
  report.finish();
}

}  // namespace sluice::cli
