#include "text/jinja/interpreter.h"

#include <algorithm>
#include <utility>

#include "text/jinja/containers.h"
#include "text/jinja/printing.h"

namespace sluice::jinja {

// A macro, with the scope in which it was defined.
struct Closure {
  const Node* macro;
  size_t scope;
  uint64_t serial;
};

namespace {

// The variables of a render. Only the innermost scope is ever written, so all scopes share one stack.
class Scopes {
 public:
  // A scope for as long as this object lives.
  class Open {
   public:
    explicit Open(Scopes& scopes) : Open(scopes, scopes.scopes_.size() - 1) {}
    Open(Scopes& scopes, const Closure& closure) : Open(scopes, scopes.scope_of(closure)) {}
    Open(const Open&) = delete;
    Open& operator=(const Open&) = delete;
    ~Open() {
      owner_.bindings_.resize(owner_.scopes_.back().start);
      owner_.scopes_.pop_back();
    }

   private:
    Open(Scopes& scopes, size_t parent) : owner_(scopes) {
      scopes.scopes_.push_back({scopes.bindings_.size(), parent, ++scopes.serial_});
    }

    Scopes& owner_;
  };

  Scopes(Heap& heap, std::vector<Value> globals) : heap_(heap), globals_(std::move(globals)) {}

  Value get(Symbol symbol) {
    for (size_t scope = scopes_.size() - 1; scope != 0; scope = scopes_[scope].parent) {
      if (const Value* value = find(scope, symbol)) return *value;
    }
    return globals_[symbol];
  }

  void set(Symbol symbol, const Value& value) {
    if (Value* slot = scopes_.size() == 1 ? &globals_[symbol] : find(scopes_.size() - 1, symbol)) {
      *slot = value;
    } else {
      bindings_.push_back({symbol, value});
    }
  }

  Closure close_over(const Node& macro) const { return {&macro, scopes_.size() - 1, scopes_.back().serial}; }

 private:
  struct Binding {
    Symbol symbol;
    Value value;
  };

  struct Scope {
    size_t start, parent;
    uint64_t serial;
  };

  Value* find(size_t scope, Symbol symbol) {
    const size_t start = scopes_[scope].start;
    const size_t end = scope + 1 < scopes_.size() ? scopes_[scope + 1].start : bindings_.size();
    heap_.spend(1 + (end - start) / 16);
    for (size_t i = start; i < end; ++i) {
      if (bindings_[i].symbol == symbol) return &bindings_[i].value;
    }
    return nullptr;
  }

  size_t scope_of(const Closure& closure) const {
    if (closure.scope >= scopes_.size() || scopes_[closure.scope].serial != closure.serial) {
      fail("the macro '{}' is called after the block that defines it has ended", closure.macro->name);
    }
    return closure.scope;
  }

  Heap& heap_;
  std::vector<Value> globals_;  // scope 0, by symbol
  std::vector<Binding> bindings_;
  std::vector<Scope> scopes_{Scope{}};
  uint64_t serial_ = 0;
};

class Interpreter {
 public:
  Interpreter(Heap& heap, std::vector<Value> globals) : heap_(heap), scopes_(heap, std::move(globals)) {}

  std::string render(const Node& root) {
    try {
      execute(root);
    } catch (const Raised&) {
      throw;
    } catch (const Error& error) {
      fail_at(line_, error.what());
    }
    return std::move(output_);
  }

 private:
  enum class Flow { onward, leave_loop, next_turn };

  Flow execute(const Node& node) {
    const Heap::Level level(heap_);
    const auto& children = node.children;
    switch (node.form) {
      case Form::block:
        for (const Node* statement : children) {
          if (const Flow flow = execute(*statement); flow != Flow::onward) return flow;
        }
        break;
      case Form::branch:
        for (size_t i = 0; i < children.size(); i += 2) {
          if (i + 1 == children.size()) return execute(*children[i]);
          if (evaluate(children[i]).truthy()) return execute(*children[i + 1]);
        }
        break;
      case Form::print: heap_.append(output_, to_string(heap_, evaluate(children[0]))); break;
      case Form::assign: assign(*children[0], evaluate(children[1])); break;
      case Form::loop: return loop(node);
      case Form::scope: return scope(node);
      default: return node.form == Form::leave_loop ? Flow::leave_loop : Flow::next_turn;
    }
    return Flow::onward;
  }

  void assign(const Node& target, const Value& value) {
    if (target.form == Form::variable) return scopes_.set(target.symbol, value);
    if (target.form == Form::attribute) {
      const Value object = evaluate(target.children[0]);
      if (!object.is(Kind::name_space)) object.is_not("a namespace");
      return store(heap_, *object.dict, text(target.name), value);
    }
    const Items items = iterate(heap_, value);
    if (items.size() != target.children.size())
      fail("cannot unpack {} values into {}", items.size(), target.children.size());
    for (size_t i = 0; i < items.size(); ++i) assign(*target.children[i], items[i]);
  }

  Items loop_items(const Node& node) {
    const Items items = iterate(heap_, evaluate(node.children[1]));
    if (node.children[2] == nullptr) return items;
    const Scopes::Open open(scopes_);
    std::vector<Value> kept;
    for (const Value& item : items) {
      assign(*node.children[0], item);
      if (!evaluate(node.children[2]).truthy()) continue;
      heap_.claim(sizeof item);
      kept.push_back(item);
    }
    return heap_.sequence(kept).items;
  }

  Flow loop(const Node& node) {
    const Items items = loop_items(node);
    Loop* state = heap_.keep(Loop{.items = items});
    bool finished_a_turn = false;  // what Jinja's `else` really asks
    for (size_t index = 0; index < items.size(); ++index) {
      const Scopes::Open open(scopes_);
      state->index = index;
      scopes_.set(Syntax::kLoop, {Kind::loop, state});
      assign(*node.children[0], items[index]);
      const Flow flow = execute(*node.children[3]);
      if (flow == Flow::leave_loop) break;
      finished_a_turn |= flow == Flow::onward;
    }
    if (finished_a_turn || node.children[4] == nullptr) return Flow::onward;
    const Scopes::Open open(scopes_);
    return execute(*node.children[4]);
  }

  Flow scope(const Node& node) {
    std::vector<Value> values;
    for (size_t i = 2; i < node.children.size(); i += 2) values.push_back(evaluate(node.children[i]));
    const Scopes::Open open(scopes_);
    for (size_t i = 0; i < values.size(); ++i) assign(*node.children[2 * i + 1], values[i]);
    return execute(*node.children[0]);
  }

  // A null node gives an absent value.
  Value evaluate(const Node* node) {
    if (node == nullptr) return {};
    const Heap::Level level(heap_);
    const auto& children = node->children;
    line_ = node->line;
    switch (node->form) {
      case Form::constant: return node->constant;
      case Form::variable: return scopes_.get(node->symbol);
      case Form::attribute: return attribute(heap_, evaluate(children[0]), node->name);
      case Form::item:
      case Form::binary: {
        const Value left = evaluate(children[0]);
        const Value right = evaluate(children[1]);
        return node->form == Form::item ? item(heap_, left, right) : apply(heap_, node->op, left, right);
      }
      case Form::logical_not: return boolean(!evaluate(children[0]).truthy());
      case Form::logical_and:
      case Form::logical_or: {
        const Value left = evaluate(children[0]);
        return left.truthy() == (node->form == Form::logical_or) ? left : evaluate(children[1]);
      }
      case Form::conditional:
        return evaluate(children[evaluate(children[0]).truthy() ? 1 : 2]).or_else(undefined("an if without else"));
      case Form::negate: return negate(evaluate(children[0]));
      case Form::chain: return boolean(!chain_end(*node).is(Kind::absent));
      case Form::call: return call(*node);
      case Form::builtin: return run_builtin(*node);
      case Form::capture: return capture(*node);
      case Form::macro: return {Kind::macro, heap_.keep(scopes_.close_over(*node))};
      default: return combine(*node);
    }
  }

  static Value negate(const Value& number) {
    return number.is_integral() ? integer(-number.integer) : real(-number.as_real());
  }

  // The last operand of a chain of comparisons, or an absent value if one of them fails.
  Value chain_end(const Node& link) {
    const Heap::Level level(heap_);
    const Value left = link.form == Form::chain ? chain_end(*link.children[0]) : evaluate(link.children[0]);
    if (left.is(Kind::absent)) return left;
    const Value right = evaluate(link.children[1]);
    return apply(heap_, link.op, left, right).truthy() ? right : Value{};
  }

  // A list, tuple, dict or slice.
  Value combine(const Node& node) {
    heap_.claim(node.children.size() * sizeof(Value));
    std::vector<Value> parts(node.children.size());
    std::transform(node.children.begin(), node.children.end(), parts.begin(),
                   [&](const Node* part) { return evaluate(part); });
    if (node.form == Form::slice) return slice(heap_, parts[0], parts[1], parts[2], parts[3]);
    if (node.form != Form::dict) return heap_.sequence(parts, node.form == Form::list ? Kind::list : Kind::tuple);
    const Value result = heap_.dict();
    for (size_t i = 0; i < parts.size(); i += 2) store(heap_, *result.dict, parts[i], parts[i + 1]);
    return result;
  }

  Arguments arguments_of(const Node& node) {
    Arguments arguments;
    for (const Node* argument : std::span(node.children).subspan(1)) {
      if (argument->form == Form::keyword) {
        arguments.named.push_back({text(argument->name), evaluate(argument->children[0])});
      } else if (argument->form == Form::spread) {
        const Items items = iterate(heap_, evaluate(argument->children[0]));
        heap_.claim(items.size_bytes());
        arguments.positional.insert(arguments.positional.end(), items.begin(), items.end());
      } else if (argument->form == Form::spread_keys) {
        const Value mapping = evaluate(argument->children[0]);
        if (!mapping.is(Kind::dict)) mapping.is_not("a mapping");
        heap_.claim(mapping.dict->entries.size() * sizeof(Entry));
        for (const Entry& entry : mapping.dict->entries)
          arguments.named.push_back({text(entry.key.as_text()), entry.value});
      } else {
        arguments.positional.push_back(evaluate(argument));
      }
    }
    return arguments;
  }

  Value run_builtin(const Node& node) {
    if (node.builtin == nullptr) fail("the filter or test '{}' is not supported", node.name);
    const Value subject = evaluate(node.children[0]).or_else(captured_);
    return node.builtin->run({heap_, subject, arguments_of(node)});
  }

  Value call(const Node& node) {
    const Value callee = evaluate(node.children[0]);
    const Arguments arguments = arguments_of(node);
    if (callee.is(Kind::macro)) return call_macro(*callee.closure, arguments);
    if (!callee.is(Kind::function)) callee.is_not("callable");
    const Function& function = callee.function;
    return function.builtin->run({heap_, function.self != nullptr ? *function.self : Value{}, arguments});
  }

  Value call_macro(const Closure& closure, const Arguments& arguments) {
    const Node& macro = *closure.macro;
    const std::span parameters = std::span(macro.children).subspan(1);
    const Scopes::Open open(scopes_, closure);
    heap_.spend(parameters.size() * (1 + arguments.named.size()));
    bind_extras(macro, arguments);
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Node& parameter = *parameters[i];
      Value value = arguments.at(i).or_else(arguments.find(parameter.name));
      if (value.is(Kind::absent)) value = evaluate(parameter.children[0]).or_else(undefined(parameter.name));
      scopes_.set(parameter.symbol, value);
    }
    return output_of(*macro.children[0]);
  }

  // Binds the arguments that no parameter takes to `varargs`, `kwargs` and `caller`.
  void bind_extras(const Node& macro, const Arguments& arguments) {
    const size_t taken = std::min(arguments.positional.size(), macro.children.size() - 1);
    if (macro.takes_varargs) {
      scopes_.set(Syntax::kVarargs, heap_.sequence(Items(arguments.positional).subspan(taken), Kind::tuple));
    } else if (taken < arguments.positional.size()) {
      fail("the macro '{}' takes at most {} arguments", macro.name, taken);
    }
    const Value kwargs = macro.takes_kwargs ? heap_.dict() : Value{};
    if (macro.takes_kwargs) scopes_.set(Syntax::kKwargs, kwargs);
    const std::span open_parameters = std::span(macro.children).subspan(1 + taken);
    for (const Entry& entry : arguments.named) {
      const auto has_its_name = [&](const Node* parameter) { return parameter->name == entry.key.text; };
      if (std::any_of(open_parameters.begin(), open_parameters.end(), has_its_name)) continue;
      if (entry.key.text == "caller") {
        scopes_.set(Syntax::kCaller, entry.value);
      } else if (macro.takes_kwargs) {
        store(heap_, *kwargs.dict, entry.key, entry.value);
      } else {
        fail("the macro '{}' does not expect the argument '{}'", macro.name, entry.key.text);
      }
    }
  }

  Value output_of(const Node& block) {
    const size_t start = output_.size();
    execute(block);
    const Value result = heap_.text(std::string_view(output_).substr(start));
    output_.resize(start);
    return result;
  }

  Value capture(const Node& node) {
    const Scopes::Open open(scopes_);
    captured_ = output_of(*node.children[0]);
    return node.children[1] == nullptr ? captured_ : evaluate(node.children[1]);
  }

  Heap& heap_;
  Scopes scopes_;
  std::string output_;
  Value captured_;  // the subject of a block's first filter
  int line_ = 1;
};

}  // namespace

std::string interpret(const Syntax& syntax, Heap& heap, Dict& variables) {
  std::vector<Value> globals(syntax.symbols.size());
  for (const auto& [name, symbol] : syntax.symbols) {
    if (const Value* given = lookup(heap, variables, text(name))) {
      globals[symbol] = *given;
    } else if (const Builtin* builtin = find_global(name)) {
      globals[symbol] = {Kind::function, Function{builtin, nullptr}};
    } else {
      globals[symbol] = undefined(name);
    }
  }
  return Interpreter(heap, std::move(globals)).render(*syntax.root);
}

}  // namespace sluice::jinja
