#include "ops/harness/scenario.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "backends/reference/backend.h"
#include "base/format.h"
#include "runtime/traffic.h"

namespace sluice::test {
namespace {

using Floats = std::span<const float>;

constexpr size_t kMostReportedSteps = 3;

// f32's figure stands for sums of thousands of terms.
double rounding_error(DType dtype) {
  switch (dtype) {
    case DType::f32: return 0x1p-18;
    case DType::f16: return 0x1p-11;
    case DType::bf16: return 0x1p-8;
    case DType::int8: return 0x1p-7;
    default: return 0x1p-4;
  }
}

double root_mean_square(Floats x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size()));
}

bool stateless(const Program& program) {
  return program.feature_width == 0 && program.condition_width == 0 &&
         std::ranges::all_of(program.ops, [](const Op& op) {
           if (const auto* embed = std::get_if<op::Embed>(&op.kind)) return embed->by == op::Embed::By::token;
           return std::holds_alternative<op::Linear>(op.kind) || std::holds_alternative<op::SwiGlu>(op.kind) ||
                  std::holds_alternative<op::Moe>(op.kind) || std::holds_alternative<op::Norm>(op.kind);
         });
}

// Without state a row depends on its token alone, so the reference computes each token once.
Trace play_by_token(const Program& program, const Script& script) {
  const StepResult table = every_token_on_reference(program);

  Trace trace;
  for (const Step& step : script.steps()) {
    StepResult& result = trace.emplace_back();
    for (const std::vector<float>& rows : table.values) {
      const size_t width = rows.size() / program.vocab_size();
      std::vector<float>& gathered = result.values.emplace_back();
      for (const Token token : step.tokens) {
        gathered.insert(gathered.end(), rows.data() + token * width, rows.data() + (token + 1) * width);
      }
    }
  }
  return trace;
}

std::string describe_row(const Step& step, int row) {
  int first = 0;
  for (const Step::Sequence& sequence : step.sequences) {
    if (row < first + sequence.rows) {
      return format("row {} (slot {}, position {})", row, sequence.slot, sequence.position + row - first);
    }
    first += sequence.rows;
  }
  return {};
}

std::string compare_value(const Step& step, Floats got, Floats want, size_t width, double limit, bool elementwise) {
  if (got.size() != want.size()) return format("{} elements instead of {}", got.size(), want.size());
  const double overall = root_mean_square(want);
  // A row may be small by cancellation, and narrow values, built to have a scale of 1, by chance.
  const double least = width < 64 ? 1 : overall;
  std::string first;
  double squares = 0;
  double worst = 0;
  size_t wrong = 0;
  size_t last_row = 0;
  std::pair<size_t, size_t> columns{width, 0};
  for (size_t row = 0; row < want.size() / width; ++row) {
    const double floor = elementwise ? 0 : std::max(least, root_mean_square(want.subspan(row * width, width)));
    for (size_t column = 0; column < width; ++column) {
      const size_t i = row * width + column;
      const double error = std::abs(double{got[i]} - want[i]);
      const double scale = std::abs(want[i]) + floor;
      squares += error * error;
      if (error <= limit * scale) continue;
      if (wrong++ == 0) {
        first = format("{} column {}: {:.6g}, not {:.6g}", describe_row(step, static_cast<int>(row)), column, got[i],
                       want[i]);
      }
      worst = std::max(worst, error / scale);
      last_row = row;
      columns = {std::min(columns.first, column), std::max(columns.second, column)};
    }
  }
  const double relative = squares == 0 ? 0 : std::sqrt(squares / static_cast<double>(want.size())) / overall;
  if (wrong > 0) {
    return format(
        "relative error {:.3g}; {} of {} wrong, up to row {}, in columns {}-{}, worst {:.3g} > {:.3g}; first {}",
        relative, wrong, want.size(), last_row, columns.first, columns.second, worst, limit, first);
  }
  return width < 64 || relative <= limit / 3 ? "" : format("relative error {:.3g} > {:.3g}", relative, limit / 3);
}

std::string describe(const ScoredToken& scored) {
  std::string text = format("token {} logprob {:.5g} rank {} top", scored.token, scored.logprob, scored.rank);
  for (size_t i = 0; i < std::min<size_t>(scored.top.size(), 5); ++i) {
    text += format(" {}:{:.5g}", scored.top[i].token, scored.top[i].logprob);
  }
  return text + format(" ({} in all)", scored.top.size());
}

bool agree(const Step::Readout& readout, const ScoredToken& got, const ScoredToken& want, double limit, bool exact) {
  const auto close = [&](const auto& a, const auto& b) {
    return (!exact || a.token == b.token) && std::abs(a.logprob - b.logprob) <= limit;
  };
  if (got.token == kRejected || want.token == kRejected) return got.token == want.token;
  if ((exact || readout.token != kSample) && got.token != want.token) return false;
  if (readout.top_logprobs == kNoLogprobs) return true;
  return close(got, want) && (!exact || got.rank == want.rank) && std::ranges::equal(got.top, want.top, close);
}

std::string compare_tokens(const Step& step, const StepResult& got, const StepResult& want, double limit, bool exact) {
  if (got.tokens.size() != want.tokens.size())
    return format("{} tokens, not {}", got.tokens.size(), want.tokens.size());
  std::string first;
  int wrong = 0;
  for (size_t i = 0; i < want.tokens.size(); ++i) {
    if (agree(step.readouts[i], got.tokens[i], want.tokens[i], limit, exact) || wrong++ > 0) continue;
    first = format("readout {} (slot {})\n    got  {}\n    want {}", i, step.sequences[step.readouts[i].sequence].slot,
                   describe(got.tokens[i]), describe(want.tokens[i]));
  }
  return wrong == 0 ? "" : format("{} of {} readouts wrong; first {}", wrong, want.tokens.size(), first);
}

// Only the first wrong value is reported, since the later ones follow from it.
std::string compare_step(const Program& program, const Step& step, const StepResult& got, const StepResult& want,
                         const Tolerance& tolerance, double limit) {
  for (const Op& op : program.ops) {
    for (const Value value : outputs_of(op)) {
      if (!program.info(value).kept) continue;
      const std::string report = compare_value(step, got.values[value.id], want.values[value.id],
                                               program.info(value).width, limit, tolerance.elementwise);
      if (report.empty()) continue;
      return format("{} {}[{}]: {}", op.label, name_of(program.info(value).role), program.info(value).width, report);
    }
  }
  if (!step.pools.empty()) {
    const std::string report = compare_value(step, got.vectors, want.vectors, program.pooled_width(), limit, false);
    return report.empty() ? report : "pooled vectors, counted as rows: " + report;
  }
  constexpr double kSoftmaxError = 2e-4;
  return compare_tokens(step, got, want,
                        limit == 0               ? 0
                        : tolerance.exact_logits ? kSoftmaxError
                                                 : limit + kSoftmaxError,
                        tolerance.exact_logits);
}

// Rounding may turn a near tie, and then the drafts that follow, so a small share of the drafter's may differ.
std::string compare_drafts(const Scenario& scenario, const Trace& got, const Trace& want, double share) {
  const Script& script = scenario.script;
  const bool chained = !scenario.program.drafter || !scenario.program.drafter->mask_token;
  int drafted = 0;
  int different = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    if (got[i].drafts.size() != want[i].drafts.size())
      return format("step {} has {} decode rows", i, got[i].drafts.size());
    if (want[i].drafts.empty()) continue;
    int first = 0;
    for (const Step::Sequence& sequence : script.steps()[i].sequences) {
      for (int row = 0; sequence.decodes() && row < sequence.rows; ++row) {
        const bool from_drafter = row > 0 && row <= sequence.drafted;
        drafted += from_drafter ? 1 : 0;
        if (got[i].drafts[first + row] == want[i].drafts[first + row]) continue;
        const auto repeats = [&](const StepResult& result) {
          return row > 0 && result.drafts[first + row] == result.drafts[first + row - 1];
        };
        if (!from_drafter && repeats(got[i]) && repeats(want[i])) continue;  // the drafter's last, which differed
        if (!from_drafter)
          return format("step {}: {} has another token", i, describe_row(script.steps()[i], first + row));
        ++different;
        if (chained) break;
      }
      first += sequence.rows;
    }
  }
  return different <= share * drafted ? "" : format("{} of {} drafts differ from the reference's", different, drafted);
}

std::string kernel_names(const Plan& plan) {
  std::vector<std::string> names;
  for (const Launch& launch : plan.launches) {
    if (std::ranges::find(names, launch.kernel) == names.end()) names.push_back(launch.kernel);
  }
  return join(names, " ");
}

}  // namespace

Trace play(Executor& executor, const Program& program, const Script& script) {
  const size_t ahead = std::ranges::any_of(program.values, &ValueInfo::kept) ? 1 : kStepsInFlight;
  const std::vector<Step>& steps = script.steps();
  Trace trace(steps.size());
  size_t submitted = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    // Each step is a temporary, so an executor that held on to it would be caught.
    if (submitted == i) executor.submit(Step(steps[submitted++]));
    const Script::Notes& notes = script.notes(i);
    if (!notes.masks.empty()) {
      trace[i].drafts = executor.await_drafts();
      executor.supply_masks(std::vector(notes.masks));
    }
    if (submitted < std::min(i + ahead, steps.size())) executor.submit(Step(steps[submitted++]));
    trace[i].tokens = executor.collect();
    if (!steps[i].pools.empty()) trace[i].vectors = executor.take_vectors();
    for (size_t r = 0; r < notes.samples.size(); ++r) {
      if (trace[i].tokens.at(r).token == notes.samples[r]) continue;
      const Step::Readout& readout = steps[i].readouts[r];
      const Step::Sequence& sequence = steps[i].sequences[readout.sequence];
      fail("step {}, slot {}, row {} of {} at about position {}: token {}, not {} ({} is kRejected)", i, sequence.slot,
           readout.row, sequence.rows, sequence.position, trace[i].tokens[r].token, notes.samples[r], kRejected);
    }
    for (int id = 0; id < std::ssize(program.values); ++id) {
      trace[i].values.push_back(program.values[id].kept ? executor.read({id}) : std::vector<float>());
    }
  }
  return trace;
}

StepResult every_token_on_reference(const Program& program) {
  Script script(program);
  std::vector<Token>& tokens = script.step({{0, program.vocab_size()}}).tokens;
  std::iota(tokens.begin(), tokens.end(), 0);
  return play(*reference::make_backend()->load(program, {}, script.capacity()), program, script).front();
}

Trace play_on_reference(const Program& program, const Script& script) {
  if (stateless(program)) return play_by_token(program, script);
  return play(*reference::make_backend()->load(program, {}, script.capacity()), program, script);
}

std::string differences(const Backend& backend, const Precision& precision, const Scenario& scenario,
                        const Trace& expected) {
  const auto compare = [&](const Trace& got, const Trace& want, const Tolerance& tolerance) {
    double rounding = 0;
    for (const Role role : {Role::linear_input, Role::quantised_product, Role::batched_product, tolerance.coarsest}) {
      rounding = std::max(rounding, rounding_error(precision[role]));
    }
    const double limit = tolerance.roundings * (tolerance.all_f32 ? rounding_error(DType::f32) : rounding);
    std::string report;
    std::vector<std::string> wrong_steps;
    for (size_t i = 0; i < want.size(); ++i) {
      const Step& step = scenario.script.steps()[i];
      const std::string wrong = compare_step(scenario.program, step, got[i], want[i], tolerance, limit);
      if (wrong.empty()) continue;
      const StepShape shape = shape_of(step);
      wrong_steps.push_back(format("{}:{}d+{}p", i, shape.decode_rows, shape.prefill_rows));
      if (wrong_steps.size() > kMostReportedSteps) continue;
      report += format("step {} [{}]\n  {}\n", wrong_steps.back(),
                       kernel_names(backend.plan(scenario.program, precision, shape)), wrong);
    }
    if (report.empty()) return compare_drafts(scenario, got, want, limit == 0 ? 0 : std::clamp(limit, 0.02, 0.12));
    return report + format("{} of {} steps are wrong (step:decode+prefill rows): {:.300}", wrong_steps.size(),
                           want.size(), join(wrong_steps, " "));
  };

  const std::unique_ptr<Executor> executor = backend.load(scenario.program, precision, scenario.script.capacity());
  const Trace first = play(*executor, scenario.program, scenario.script);
  if (std::string report = compare(first, expected, scenario.tolerance); !report.empty()) return report;
  const Trace second = play(*executor, scenario.program, scenario.script);
  const std::string report = compare(second, first, {.roundings = 0, .exact_logits = true});
  return report.empty() ? report : "the first run is right, but a second gives other bits:\n" + report;
}

}  // namespace sluice::test
