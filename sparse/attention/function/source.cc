#include "lacuna/sparse/attention/function/source.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <unordered_map>

#include "lacuna/sparse/attention/function/linear_sum.h"
#include "lacuna/sparse/attention/function/source_helpers.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {
namespace {

using fusion::name_of;
using Kind = PairStep::Kind;

/// What each entry does for one of the two functions.
struct Bodies {
  std::string value, gradient, finish, prefetch, shares, square;
  int share_count = 0;
};

class Writer {
 public:
  Writer(const AttentionProblem& problem, const BoundProgram& bound, std::vector<uint64_t>& words)
      : p_(problem), bound_(bound), program_(bound.program), words_(words), is_exact_(program_.steps.size()) {
    // An approximation could move a result over a threshold.
    for (auto i = std::ssize(is_exact_) - 1; i >= 0; --i) {
      const PairStep& step = program_.steps[i];
      const bool has_threshold =
          step.kind == Kind::apply
              ? step.high < kInfinity<double> || step.formula == Formula::floor || step.formula == Formula::round
              : step.held == DType::i64;
      for (const int input : step.inputs) {
        if (input != kNoStep && (has_threshold || is_exact_[i]) && i <= program_.value) is_exact_[input] = true;
      }
    }
  }

  Bodies write(bool is_backward) {
    Bodies bodies;
    for (int which = 0; which < std::ssize(program_.reads) && shared_reads_.size() < kLinkedShares; ++which) {
      if (!is_summed(which)) continue;
      const LinearSum sum(program_, program_.reads[which].position);
      if (std::ranges::count(sum.terms, Side::pair, &LinearSum::Term::side) == std::ssize(sum.terms)) continue;
      const std::string of_key = share(which, sum, Side::key), of_query = share(which, sum, Side::query);
      line("shares[", shared_reads_.size(), "] = of_key ? ", of_key, " : ", of_query, ";");
      shared_reads_.push_back(which);
    }
    bodies.shares = end_body(""), bodies.share_count = static_cast<int>(shared_reads_.size());
    define(program_.value);
    bodies.value = end_body(text("return ", value(program_.value), ";"));
    for (int which = 0; which < std::ssize(program_.reads); ++which) {
      const PairRead& read = program_.reads[which];
      if ((read.side != Side::query && read.side != Side::key) || is_reordered()) continue;
      line("if (", read.side == Side::key ? "" : "!", "of_keys) prefetch(", data(which), " + ", position(which), ");");
    }
    bodies.prefetch = end_body("");
    if (!is_backward) return bodies;
    for (int which = 0; which < std::ssize(program_.reads); ++which) add_to_gradient(which);
    for (int which = 0; which < (program_.channels > 0 ? 2 : 1); ++which) {
      const int step = program_.input_gradients[which];
      if (step != kNoStep) define(step);
      line(program_.channels > 0 ? text("EACH gradients[", which, " * kLanes + j] = ") : "gradients[0] = ",
           step == kNoStep ? "0" : value(step), ";");
    }
    bodies.gradient = end_body("");
    for (int which = 0; which < std::ssize(program_.reads); ++which) {
      if (program_.reads[which].is_learned() && fits_a_square(which))
        line("add_square(", gradient(which), ", ", run(which, "square"), ", *", run(which, "even"), ", *",
             run(which, "odd"), ");");
    }
    if (program_.channels == 0) bodies.square = end_body("");
    for (int which = 0; which < std::ssize(program_.reads); ++which) finish_gradient(which);
    bodies.finish = end_body("");
    return bodies;
  }

 private:
  template <class... Parts>
  static std::string text(const Parts&... parts) {
    std::string all;
    const auto append = [&]<class Part>(const Part& part) {
      if constexpr (std::is_integral_v<Part>)
        all += std::to_string(part);
      else if constexpr (std::is_same_v<Part, DType>)
        all += detail::text(part);
      else
        all += part;
    };
    (append(parts), ...);
    return all;
  }

  template <class... Parts>
  void line(const Parts&... parts) {
    body_ += text("    ", parts..., "\n");
  }

  std::string end_body(const std::string& last) {
    is_defined_.assign(program_.steps.size(), false);
    const std::string live = text("    bool live[kLanes]; EACH live[j] = kTeam * kLanes == ", program_.channels,
                                  " || (unsigned)at.column + j < ", program_.channels, ";\n");
    return (program_.channels > 0 ? live : "") + std::exchange(body_, "") + "    " + last + '\n';
  }

  /// Sizes, numbers and addresses are parameters, so that few calls need a new source. Each use has one word.
  template <class T>
  std::string parameter(const std::string& use, const std::string& type, T x) {
    auto [entry, is_new] = parameters_.try_emplace(use);
    if (is_new) {
      entry->second = text("word<", type, ">(words, ", words_.size(), ")");
      std::memcpy(&words_.emplace_back(), static_cast<const void*>(&x), sizeof(x));
    }
    return entry->second;
  }

  std::string number(int i) {
    const PairStep& step = program_.steps[i];
    return with_compute_type(
        step.held, [&]<class T>() { return parameter(text("number", i), text(step.held), convert<T>(step.number)); });
  }

  std::string data(int which) {
    return parameter(text("data", which), text("const ", program_.reads[which].held, "*"), bound_.tables[which].data);
  }

  static const char* index_type(const PairRead& read) { return read.size <= INT32_MAX ? "i32" : "i64"; }

  bool is_reordered() const { return p_.queries.tokens != nullptr; }

  /// The number of the pair's key or query.
  std::string token(bool of_key) {
    std::string slot = of_key ? "(at.key + at.key_step)" : "(at.query + at.query_step)";
    if (!is_reordered()) return slot;
    return text("token(", parameter(slot, "const i32*", (of_key ? p_.keys : p_.queries).tokens), " + ", slot, ")");
  }

  bool is_summed(int which) const {
    return program_.reads[which].side == Side::pair && program_.reads[which].size <= INT32_MAX;
  }

  /// The terms of a read's position that depend on this side.
  std::string share(int which, const LinearSum& sum, Side side) {
    std::string found = side == Side::query ? parameter(text("constant", which), "unsigned", sum.constant) : "0u";
    for (const LinearSum::Term& term : sum.terms) {
      if (term.side != side) continue;
      define(term.step);
      const PairStep& step = program_.steps[term.step];
      const bool is_small = step.held == DType::f32 && std::max(-step.low, step.high) < 0x1p22;
      found += text(" + (unsigned)", is_small ? "small_whole(" : "(i64)(", value(term.step), ") * ",
                    parameter(text("factor", which, "of", term.step), "unsigned", term.factor));
    }
    return "(" + found + ")";
  }

  /// A bad index is reported by its check, and meanwhile reads some other element.
  std::string summed_position(int which) {
    const PairRead& read = program_.reads[which];
    const LinearSum sum(program_, read.position);
    for (const int check : sum.checks) define(check);
    std::string sides = share(which, sum, Side::query);
    sides += " + " + share(which, sum, Side::key);
    if (const auto at = std::ranges::find(shared_reads_, which); at != shared_reads_.end()) {
      const std::string member = text("_shares->of_read[", at - shared_reads_.begin(), "]");
      sides = text("(at.query_shares ? at.query", member, " + at.key", member, " : ", sides, ")");
    }
    sides += " + " + share(which, sum, Side::pair);
    const auto last = static_cast<uint32_t>(read.size - (read.has_channels ? program_.channels : 1));
    return text("min(", sides, ", ", parameter(text("last", which), "unsigned", last), ")");
  }

  /// Without the step of a query or a key, if that is left out.
  std::string position(int which, bool with_step = true) {
    const PairRead& read = program_.reads[which];
    const char* type = index_type(read);
    if (is_summed(which)) return summed_position(which);
    if (read.side == Side::pair) return define(read.position), text("i64(", value(read.position), ")");
    std::string sum = read.first == 0 ? "0" : parameter(text("first", which), type, read.first);
    const auto add = [&](const char* use, const std::string& index, int64_t stride) {
      if (stride > 0) sum += text(" + (", type, ")", index);
      if (stride > 1) sum += " * " + parameter(text(use, which), type, stride);
    };
    add("batch", "at.batch", read.batch_stride), add("head", "at.head", read.head_stride);
    const bool by_key = read.side == Side::key;
    add("row", with_step ? token(by_key) : by_key ? "at.key" : "at.query", read.stride);
    return "(" + sum + ")";
  }

  std::string load(int which) {
    const PairRead& read = program_.reads[which];
    if (read.has_channels)
      return text("get(", data(which), " + ", position(which), " + (live[j] ? at.column + j : 0))");
    const bool is_even = (read.first | read.batch_stride | read.head_stride) % 2 == 0 &&
                         std::bit_cast<uint64_t>(bound_.tables[which].data) % 8 == 0;
    if (read.held != DType::f32 || read.stride != 1 || is_reordered())
      return text("get(", data(which), " + ", position(which), ")");
    const char* side = read.side == Side::key ? ", at.key" : ", at.query";
    return text("get_one_of_two(", data(which), " + ", position(which, false), side, "_step",
                is_even ? text(side, "_aligned)") : ", false)");
  }

  std::string value(int i) const { return text("v", i, program_.steps[i].has_channels ? "[j]" : ""); }

  std::string coordinate(const PairStep& step) {
    const DType type = step.held;
    if (step.which < kQueryAxis) return text("(", type, step.which == kHeadAxis ? ")(i32)at.head" : ")at.batch");
    const std::string side = step.by_key ? "at.key" : "at.query",
                      offset = step.by_key
                                   ? "0"
                                   : parameter("offset", type == DType::f32 ? "i32" : "i64", program_.query_offset);
    if (is_reordered()) return text("(", type, ")(", token(step.by_key), " + ", offset, ")");
    return text("(", type, ")(", side, " + ", offset, ") + ", side, "_step");
  }

  bool is_quick(int i) const {
    return element_size(p_.dtype) == 2 && program_.steps[i].held == DType::f32 && !is_exact_[i];
  }

  /// The two factors of a step that is a product in float32, or else empty strings.
  std::array<std::string, 2> factors_of(int i) const {
    const PairStep& step = program_.steps[i];
    if (step.held != DType::f32) return {};
    if (step.kind == Kind::input && !step.has_channels) return {"(f32)given[0]", "(f32)given[1]"};
    if (step.kind != Kind::apply) return {};
    if (step.formula == Formula::multiply) return {value(step.inputs[0]), value(step.inputs[1])};
    if (step.formula == Formula::divide && is_quick(i))
      return {value(step.inputs[0]), "inverse(" + value(step.inputs[1]) + ")"};
    return {};
  }

  /// A score must have the same bits in every pass, so the compiler is not left to join products and sums.
  std::string formula(int i) const {
    const PairStep& step = program_.steps[i];
    const Formula formula = step.formula;
    const std::string a = value(step.inputs[0]), b = step.inputs[1] == kNoStep ? "" : value(step.inputs[1]);
    if (const auto [x, y] = factors_of(i); !x.empty()) return text("__fmul_rn(", x, ", ", y, ")");
    if (step.held == DType::f32 && (formula == Formula::add || formula == Formula::subtract)) {
      const char* sign = formula == Formula::add ? "" : "-";
      if (const auto [x, y] = factors_of(step.inputs[1]); !x.empty() && !is_exact_[i])
        return text("fmaf(", sign, x, ", ", y, ", ", a, ")");
      if (const auto [x, y] = factors_of(step.inputs[0]); !x.empty() && !is_exact_[i])
        return text("fmaf(", x, ", ", y, ", ", sign, b, ")");
      return text("__fadd_rn(", a, ", ", sign, b, ")");
    }
    if (formula == Formula::relu && step.held == DType::f32) return text("quick_relu(", a, ")");
    if (formula == Formula::abs && step.held == DType::f32) return text("fabsf(", a, ")");
    if (is_quick(i)) {
      if (formula == Formula::sqrt) return text("quick_sqrt(", a, ")");
      if (formula == Formula::sqrt_backward) return text(a, " * inverse(2 * ", b, ")");
      if (formula == Formula::rsqrt) return text("quick_rsqrt(", a, ")");
      if (formula == Formula::exp) return text("quick_exp2(", a, " * 1.44269504f)");
      if (formula == Formula::log) return text("quick_log2(", a, ") * 0.693147181f");
      if (formula == Formula::sigmoid) return text("logistic(", a, ")");
      // The hardware's has 11 good bits: more than bfloat16 keeps of a key, but too few for float16.
      if (formula == Formula::tanh && p_.dtype == DType::bf16) return text("quick_tanh(", a, ")");
    }
    const std::string c = step.inputs[2] == kNoStep ? "" : value(step.inputs[2]);
    if (step.held == DType::f32 && (!is_exact_[i] || formula == Formula::divide || formula == Formula::sqrt)) {
      if (std::string straight = without_branches(formula, a, b, c); !straight.empty()) return straight;
    }
    return text(name_of(formula), "_of<", step.held, ">(", a, b.empty() ? "" : ", " + b, c.empty() ? "" : ", " + c,
                ")");
  }

  /// CUDA's quotients, roots, powers and sines branch for rare cases. With one for each pair in a tile, linking
  /// would take minutes. A quotient or a root that float32 can hold is still exact.
  static std::string without_branches(Formula formula, const std::string& a, const std::string& b,
                                      const std::string& c) {
    switch (formula) {
      case Formula::divide: return text("over(", a, ", ", b, ")");
      case Formula::divide_backward: return text("-times_over(", a, ", roughly_over(", b, ", ", c, "), ", c, ")");
      case Formula::times_over: return text("times_over(", a, ", ", b, ", ", c, ")");
      case Formula::log1p_backward: return text("roughly_over(", a, ", 1 + ", b, ")");
      case Formula::sigmoid: return text("roughly_over(1, 1 + expf(-", a, "))");
      case Formula::sqrt: return text("root(", a, ")");
      case Formula::sqrt_backward: return text("roughly_over(", a, ", 2 * ", b, ")");
      case Formula::rsqrt: return text("rsqrtf(", a, ")");
      case Formula::pow: return text("power(", a, ", ", b, ")");
      case Formula::sin: return text("sinpif(half_turns(", a, "))");
      case Formula::cos: return text("cospif(half_turns(", a, "))");
      case Formula::sin_backward: return text(a, " * cospif(half_turns(", b, "))");
      case Formula::cos_backward: return text("-", a, " * sinpif(half_turns(", b, "))");
      default: return "";
    }
  }

  std::string expression(int i) {
    const PairStep& step = program_.steps[i];
    const int first = step.inputs[0];
    switch (step.kind) {
      case Kind::number: return number(i);
      case Kind::coordinate: return coordinate(step);
      case Kind::input:
        if (step.has_channels) return text("given[", step.which, " * kLanes + j]");
        return step.held == DType::f32 ? "__fmul_rn(given[0], given[1])" : "__dmul_rn(given[0], given[1])";
      case Kind::upstream: return "upstream";
      case Kind::read: return load(step.which);
      case Kind::check: return text("checked(", value(first), ", ", number(i), ", at, words)");
      case Kind::apply: return formula(i);
      case Kind::convert: {
        const PairStep& from = program_.steps[first];
        const bool is_small = from.low >= INT32_MIN && from.high <= INT32_MAX;  // Conversions of 64 bits are slow.
        return text("rounded<", step.dtype, ">(", is_small && from.held != DType::f64 ? "(i32)" : "", value(first),
                    ")");
      }
      case Kind::spread: return value(first);
      case Kind::reduce: return text("reduce<", name_of(step.how), ">(v", first, ", live)");
    }
    return "";
  }

  void define(int i) {
    if (is_defined_[i]) return;
    is_defined_[i] = true;
    const PairStep& step = program_.steps[i];
    for (const int input : step.inputs) {
      if (input != kNoStep) define(input);
    }
    if (step.has_channels) return line(step.held, " v", i, "[kLanes]; EACH v", i, "[j] = ", expression(i), ";");
    line("const ", step.held, " v", i, " = ", expression(i), ";");
  }

  std::string gradient(int which) {
    const PairRead& read = program_.reads[which];
    const BoundProgram::Table& table = bound_.tables[which];
    const bool has_bins = table.bins != nullptr;
    return text("Gradient<", read.held, ", ", has_bins ? "true" : "false", ">{",
                parameter(text("sums", which), "void*", has_bins ? static_cast<void*>(table.bins) : table.sums), ", ",
                parameter(text("size", which), "i64", read.size), ", ",
                parameter(text("copies", which), "unsigned", table.copies - 1), "}");
  }

  /// Whether the read is the same for all the pairs of the thread's row.
  static const char* is_own(const PairRead& read) {
    return read.side == Side::pair ? "false" : read.side == Side::query ? "duty == 1" : "true";
  }
  std::string sums(int which) const { return text("((", program_.reads[which].held, "*)(sums + ", 8 * which, "))"); }
  std::string run(int which, const char* array = "sums") const {
    const PairRead& read = program_.reads[which];
    return text("((Run<", read.held, ", ", read.size <= INT32_MAX ? "unsigned" : "i64", ">*)(", array, " + ", 8 * which,
                "))");
  }
  /// Whether each of its terms takes one word.
  bool fits_a_square(int which) const {
    return is_summed(which) && program_.reads[which].held == DType::f32 && program_.channels == 0;
  }

  void add_to_gradient(int which) {
    const PairRead& read = program_.reads[which];
    if (!read.is_learned()) return;
    define(read.gradient);
    const std::string at = position(which), term = value(read.gradient);
    line("if (duty & ", static_cast<int>(duty_for(read.side)), ") {");
    if (read.has_channels) {
      line("  if (", is_own(read), ") { EACH if (at.exists) ", sums(which), "[j] += ", term, "; }");
      line("  else if (at.exists) ", gradient(which), ".add_channels<", program_.channels, ">(", at, ", v",
           read.gradient, ", at.column);");
    } else {
      line("  if (", is_own(read), ") { if (at.counts) *", sums(which), " += ", term, "; }");
      const std::string next = text("{(decltype(", run(which), "->at))", at, ", at.counts ? ", term, " : 0}");
      if (fits_a_square(which)) line("  else if (square) ", run(which, "square"), "[at.column] = ", next, ";");
      line("  else ", run(which), "->add(", gradient(which), ", ", next, ");");
    }
    line("}");
  }

  void finish_gradient(int which) {
    const PairRead& read = program_.reads[which];
    if (!read.is_learned()) return;
    const std::string at = read.side == Side::pair ? "0" : position(which);
    line("if (duty & ", static_cast<int>(duty_for(read.side)), ") {");
    if (read.has_channels) {
      line("  if (", is_own(read), " && at.exists) ", gradient(which), ".add_channels<", program_.channels, ">(", at,
           ", ", sums(which), ", at.column);");
    } else {
      line("  if (", is_own(read), ") {");
      line("    const auto total = sum_over(*", sums(which), ", lanes) * (", read.held, ")factor;");
      line("    if (at.exists && (threadIdx.x & lanes) == 0) ", gradient(which), ".add(", at, ", total);");
      line("  } else ", gradient(which), ".add(", run(which), "->at, ", run(which), "->sum);");
    }
    line("}");
  }

  const AttentionProblem& p_;
  const BoundProgram& bound_;
  const PairProgram& program_;
  std::vector<uint64_t>& words_;
  std::vector<bool> is_exact_, is_defined_ = std::vector<bool>(program_.steps.size());
  std::unordered_map<std::string, std::string> parameters_;
  std::vector<int> shared_reads_;
  std::string body_;
};

/// Forward is the same whether or not anything is learned, so training and inference share its kernel.
int uses_of(const PairProgram& score, bool is_backward) {
  if (!is_backward) return int{std::ranges::count(score.steps, Kind::check, &PairStep::kind) > 0} << kUsesChecks;
  const int slope = score.input_gradients[0];
  int uses = int{slope == kNoStep || score.steps[slope].kind != Kind::upstream} << kUsesSlope;
  for (const PairRead& read : score.reads)
    uses |= int{read.is_learned()} << (duty_for(read.side) == kKeysDuty ? kUsesKeysDuty : kUsesQueriesDuty);
  return uses;
}

static_assert(kLinkedSums == 8 * PairProgram::kMostReads && kQueriesDuty == 1);

}  // namespace

LinkedSource write_linked_source(const AttentionProblem& p, bool is_backward, int team, void* report) {
  const ScoreRule& rule = p.rule;
  LinkedSource source{"", {std::bit_cast<uint64_t>(+"take"), std::bit_cast<uint64_t>(report), 0}};
  const int of_score = rule.score_function == nullptr ? 0 : uses_of(rule.score_function->program, is_backward);
  if ((of_score >> kUsesChecks & 1) != 0)
    source.words[kEachHeadChecks] =
        p.masked_matrix.count() > 1 || checks_differ_by_head(rule.score_function->program) ? 1 : 0;
  std::array<Bodies, 2> bodies;
  const std::array functions{rule.product_function, rule.score_function};
  for (const LinkedUse which : {kUsesProduct, kUsesScore}) {
    if (functions[which] != nullptr) bodies[which] = Writer(p, *functions[which], source.words).write(is_backward);
  }
  const int uses = int{functions[0] != nullptr} << kUsesProduct | int{functions[1] != nullptr} << kUsesScore |
                   int{rule.computes_terms || rule.has_biases()} << kUsesTerms |
                   int{p.dropout.drops_any()} << kUsesDropout | int{p.sums_deltas} << kUsesExactDeltas |
                   int{rule.mask.defined()} << kUsesMask | of_score;
  const auto entry = [&](const char* type, const char* name, const std::string& parameters,
                         std::string Bodies::* body) {
    return std::string("ENTRY ") + type + " linked_" + name + "(int which, const u64* words, " + parameters +
           ") {\n  if (which == 0) {\n" + bodies[0].*body + "  } else {\n" + bodies[1].*body + "  }\n" +
           (body == &Bodies::value ? "  return 0;\n}\n" : "}\n");
  };
  using std::to_string;
  const auto constant = [](const char* signature, const std::string& value) {
    return std::string("ENTRY ") + signature + " { return " + value + "; }\n";
  };
  const std::string at = "const LinkedPair& at, ";
  source.text = "constexpr int kLanes = " + to_string(16 / element_size(p.dtype)) + ", kTeam = " + to_string(team) +
                ", kApart = 1, kIsBackward = " + to_string(int{is_backward}) + ";\n#include \"prelude.cuh\"\n" +
                kSourceHelpers + constant("bool linked_uses(int use)", to_string(uses) + " >> use & 1") +
                constant("int linked_team()", "kTeam") +
                constant("int linked_share_count()", to_string(bodies[kUsesScore].share_count)) +
                entry("void", "shares", at + "bool of_key, unsigned* shares", &Bodies::shares) +
                entry("double", "value", at + "const double* given", &Bodies::value) +
                entry("void", "prefetch", at + "bool of_keys", &Bodies::prefetch) +
                entry("void", "gradient",
                      at + "const double* given, double upstream, int duty, double* gradients, u64* sums, u64* square",
                      &Bodies::gradient) +
                entry("void", "square", "const u64* square, u64* even, u64* odd", &Bodies::square) +
                entry("void", "finish", at + "int duty, int lanes, double factor, u64* sums", &Bodies::finish);
  return source;
}

}  // namespace lacuna::detail
