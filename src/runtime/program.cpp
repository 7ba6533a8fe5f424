#include "runtime/program.h"

namespace sluice {
namespace {

int table_rows(const std::vector<Op>& ops, op::Embed::By by, int otherwise) {
  for (const Op& op : ops) {
    const auto* embed = std::get_if<op::Embed>(&op.kind);
    if (embed != nullptr && embed->by == by) return embed->table.rows;
  }
  return otherwise;
}

}  // namespace

int Program::vocab_size() const { return table_rows(ops, op::Embed::By::token, 1); }

int Program::pooled_width() const {
  int width = 0;
  if (const auto* pool = std::get_if<op::Pool>(&ops.back().kind)) {
    for (const Value source : pool->sources) width += info(source).width;
  }
  return width;
}

int Program::token_types() const { return table_rows(ops, op::Embed::By::type, condition_types); }

int Program::window() const {
  int widest = 0;
  for (const Op& op : ops) {
    const auto* attention = std::get_if<op::Attention>(&op.kind);
    if (attention != nullptr && attention->window_pages) widest = std::max(widest, attention->window);
  }
  return widest;
}

bool Program::causal() const {
  return std::ranges::all_of(ops, [](const Op& op) {
    const auto* attention = std::get_if<op::Attention>(&op.kind);
    if (attention != nullptr) return attention->causal;
    return !std::holds_alternative<op::Convolution>(op.kind) && !std::holds_alternative<op::GroupNorm>(op.kind) &&
           !std::holds_alternative<op::Snake>(op.kind);
  });
}

}  // namespace sluice
