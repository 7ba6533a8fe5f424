#include <algorithm>
#include <thread>
#include <utility>

#include "base/json.h"
#include "checkpoint/model_files.h"
#include "cli/bench/child.h"
#include "cli/bench/measures.h"
#include "cli/bench/profile.h"
#include "cli/output.h"

namespace sluice::cli {
namespace bench {
namespace {

// No vocabulary in common use is smaller.
constexpr int kSmallestVocabulary = 32000;

constexpr const char* kSpeculationFlag = "--speculative-config";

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

bool has_flag(const Bench& command, std::string_view name) {
  return std::ranges::any_of(command.serve_flags,
                             [&](const std::string& flag) { return flag.substr(0, flag.find('=')) == name; });
}

// Neighbours in the list that one loaded model can serve.
struct Session {
  std::string speculation;
  std::vector<Measure> measures;
};

std::vector<Session> sessions_of(const Bench& command, const std::vector<Measure>& measures) {
  std::vector<Session> sessions;
  for (const Measure& measure : measures) {
    const std::string speculation = speculation_for(measure, has_flag(command, kSpeculationFlag));
    if (sessions.empty() || sessions.back().speculation != speculation) sessions.push_back({speculation});
    sessions.back().measures.push_back(measure);
  }
  return sessions;
}

void profile(const Bench& command, const std::vector<Measure>& measures, Report& report) {
  if (!command.url.empty()) fail("--profile loads the model itself, so it takes no --url");
  for (const Measure& measure : measures) {
    if (measure.kind != Measure::Kind::decode && measure.kind != Measure::Kind::prefill) {
      fail("--profile takes only decode-N, mtpK-N and prefill-N");
    }
  }
  for (const Session& session : sessions_of(command, measures)) {
    Bench settings = command;
    if (!session.speculation.empty()) settings.model.engine.speculation = parse_speculation(session.speculation);
    Profiler profiler(settings, session.measures);
    for (const Measure& measure : session.measures) report.add(measure, profiler.run(measure));
  }
}

void denoise(const Bench& command, const std::vector<Measure>& measures, Report& report) {
  if (!command.url.empty()) fail("denoise-N loads the model itself, so it takes no --url");
  for (const Measure& measure : measures) {
    if (measure.kind != Measure::Kind::denoise) fail("{} is for a language model, and denoise-N is not", measure.name);
  }
  for (const Measure& measure : measures) {
    const Profile profile = profile_denoising(command, measure);
    if (command.profile) {
      report.add(measure, profile);
    } else {
      const double teraflops = profile.plan.total.flops / profile.wall_seconds / 1e12;
      report.add({measure.name, profile.wall_seconds, "s", {{"rows", profile.context}, {"tflops", teraflops}}});
    }
  }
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
  const ModelFiles files(folder);
  const int vocab_size = text_config(files.config("config.json", command.model.hf_overrides)).size("vocab_size");
  Prompts prompts(command.vocab_size.value_or(vocab_size), command.sampling.seed);

  bool first = true;
  for (const Session& session : sessions_of(command, measures)) {
    const ReservedPort port;
    const Endpoint endpoint{.host = "127.0.0.1", .port = std::to_string(port.number()), .api_key = command.api_key};
    std::vector<std::string> arguments{"serve", "--model", folder, "--host", endpoint.host, "--port", endpoint.port};
    for (const std::string& flag : command.serve_flags) {
      if (session.speculation.empty() || !flag.starts_with(kSpeculationFlag)) arguments.push_back(flag);
    }
    if (!session.speculation.empty()) arguments.insert(arguments.end(), {kSpeculationFlag, session.speculation});
    if (!files.has("tokenizer.json") && !has_flag(command, "--tokenizer")) {
      arguments.emplace_back("--skip-tokenizer-init");
    }

    const Client client(endpoint, folder, command.sampling);
    const Clock::time_point launch = Clock::now();
    Child server(arguments);
    const double seconds = seconds_between(launch, first_token(server, client, prompts.next(8)));
    if (std::exchange(first, false)) report.add({"start", seconds, "s"});
    take_measures(command, session.measures, client, prompts, report);
  }
}

}  // namespace
}  // namespace bench

void run(const Bench& command) {
  const std::vector<bench::Measure> measures = bench::parse_measures(command.measures);
  bench::Report report(command.json);
  if (bench::asks_for(measures, bench::Measure::Kind::denoise)) {
    bench::denoise(command, measures, report);
  } else if (command.profile) {
    bench::profile(command, measures, report);
  } else if (command.url.empty()) {
    bench::measure_own_server(command, measures, report);
  } else {
    bench::measure_other_server(command, measures, report);
  }
  report.finish();
}

}  // namespace sluice::cli
