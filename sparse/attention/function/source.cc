#include "lacuna/sparse/attention/function/source.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <unordered_map>

#include "lacuna/ops/fuse/kernel.h"
#include "lacuna/sparse/attention/function/program.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {
namespace {

using fusion::name_of;
using Kind = PairStep::Kind;

// The loads are not volatile, so the compiler shares one among all the pairs of a row or of a column.
constexpr const char* kHelpers = LACUNA_TEXT(LACUNA_LINKED_PAIR) R"(
#define INLINE __device__ __forceinline__
#define ENTRY extern "C" __device__ __inline_hint__
extern "C" __device__ void linked_add_exactly(i64* bins, i64 stride, double x, bool is_wide);
template <class T> INLINE T word(const u64* words, int i) { return *(const T*)(words + i); }
INLINE f32 get(const f32* p) { f32 x; asm("ld.global.nc.f32 %0, [%1];" : "=f"(x) : "l"(p)); return x; }
INLINE f64 get(const f64* p) { f64 x; asm("ld.global.nc.f64 %0, [%1];" : "=d"(x) : "l"(p)); return x; }
INLINE i64 get(const i64* p) { i64 x; asm("ld.global.nc.s64 %0, [%1];" : "=l"(x) : "l"(p)); return x; }
INLINE i32 token(const i32* p) { i32 x; asm("ld.global.nc.s32 %0, [%1];" : "=r"(x) : "l"(p)); return max(x, 0); }
INLINE f32 get_one_of_two(const f32* p, int step, bool aligned) {
  if (!aligned) return get(p + step);
  f32 x, y;
  asm("ld.global.nc.v2.f32 {%0, %1}, [%2];" : "=f"(x), "=f"(y) : "l"(p + (step & ~1)));
  return step & 1 ? y : x;
}
INLINE void prefetch(const void* p) { asm volatile("prefetch.global.L1 [%0];" :: "l"(p)); }
INLINE int small_whole(f32 x) { return __float_as_int(x + 12582912.0f) - 0x4b400000; }
INLINE f32 quick_relu(f32 x) { asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x)); return x; }
INLINE f32 either(bool test, f32 yes, f32 no) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p; }" : "+f"(yes) : "f"(no), "r"((unsigned)test));
  return yes;
}
INLINE f32 roughly_over(f32 x, f32 y) { asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
INLINE f32 refined(f32 x, f32 step) { return either(fabsf(step) < fabsf(x), x + step, x); }
INLINE f32 over(f32 x, f32 y) { const f32 q = roughly_over(x, y); return refined(q, roughly_over(fmaf(-q, y, x), y)); }
INLINE f32 times_over(f32 x, f32 y, f32 z) {
  return either((x * x - 1) * (z * z - 1) > 0, either(y == 0, 0, y * roughly_over(x, z)), roughly_over(x * y, z));
}
INLINE f32 root(f32 x) {
  f32 r;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(r) : "f"(x));
  return refined(r, roughly_over(fmaf(-r, r, x), 2 * r));
}
INLINE f32 power(f32 x, f32 y) {
  const f32 size = either((y == 0) | (fabsf(x) == 1), 1, exp2f(y * log2f(fabsf(x))));
  return either(y != rintf(y), either((x < 0) & !isinf(x), __int_as_float(0x7fffffff), size),
                either(0.5f * y != rintf(0.5f * y), copysignf(size, x), size));
}
INLINE f32 half_turns(f32 x) { const f64 turns = x * 0.15915494309189535; return 2 * (turns - rint(turns)); }
#define QUICK(name, op) INLINE f32 name(f32 x) { asm(op " %0, %0;" : "+f"(x)); return x; }
QUICK(quick_sqrt, "sqrt.approx.ftz.f32") QUICK(quick_rsqrt, "rsqrt.approx.ftz.f32") QUICK(quick_tanh, "tanh.approx.f32")
QUICK(quick_exp2, "ex2.approx.ftz.f32") QUICK(quick_log2, "lg2.approx.ftz.f32") QUICK(inverse, "rcp.approx.ftz.f32")

template <class N> INLINE N checked(N index, N size, const LinkedPair& at, const u64* words) {
  const bool fits = index >= 0 && index < size;
  if (!kIsBackward && !fits && at.exists) check((i64)index, (i64)size, words[0], word<i64*>(words, 1));
  return fits ? index : 0;
}

template <class T> INLINE T sum_over(T x, int lanes) {
  _Pragma("unroll") for (int distance = 16; distance > 0; distance /= 2)
    if (lanes & distance) x += __shfl_xor_sync(0xffffffff, x, distance);
  return x;
}

// One of the copies of a table's gradient, or else its exact bins.
template <class T, bool kIsExact> struct Gradient {
  INLINE T* own() const { return (T*)sums + (blockIdx.x & last_copy) * size; }
  INLINE void add(i64 at, T x) const {
    if (x == 0) return;
    if (kIsExact) return linked_add_exactly((i64*)sums + at, size, x, sizeof(T) == 8);
    __builtin_assume(__isGlobal(own() + at));
    atomicAdd(own() + at, x);
  }
  template <int kChannels> INLINE void add_channels(i64 at, const T* x, int column) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (!kIsExact && sizeof(T) == 4 && kChannels % 4 == 0 && kLanes % 4 == 0) {
      EACH if (j % 4 == 0 && column + j < kChannels)
        asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                     :: "l"(own() + at + column + j), "f"(x[j]), "f"(x[j + 1]), "f"(x[j + 2]), "f"(x[j + 3]));
      return;
    }
#endif
    EACH if (column + j < kChannels) add(at + column + j, x[j]);
  }
  void* sums;
  i64 size;
  unsigned last_copy;
};

// Neighbouring pairs often read the same element, so their terms are summed before they go to memory.
template <class T, class Position> struct Run {
  template <class To> INLINE void add(const To& to, Position position, T x, bool counts) {
    if (counts && position != at) to.add(at, sum), at = position, sum = 0;
    if (counts) sum += x;
  }
  Position at;
  T sum;
};
)";

/// What each entry does for one of the two functions.
struct Bodies {
  std::string value, gradient, finish, prefetch;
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

  /// Without the step of a query or a key, if that is left out.
  std::string position(int which, bool with_step = true) {
    const PairRead& read = program_.reads[which];
    const char* type = index_type(read);
    if (read.side == Side::pair) {
      define(read.position);
      const bool is_small = program_.steps[read.position].held == DType::f32 && read.size < 1 << 22;
      return text(is_small ? "small_whole" : type, "(", value(read.position), ")");
    }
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
  std::string run(int which) const {
    const PairRead& read = program_.reads[which];
    return text("((Run<", read.held, ", ", index_type(read), ">*)(sums + ", 8 * which, "))");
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
      line("  else ", run(which), "->add(", gradient(which), ", ", at, ", ", term, ", at.counts);");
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
  std::string body_;
};

static_assert(kLinkedSums == 8 * PairProgram::kMostReads && kQueriesDuty == 1);

}  // namespace

LinkedSource write_linked_source(const AttentionProblem& p, bool is_backward, int team, void* report) {
  const ScoreRule& rule = p.rule;
  LinkedSource source{"", {std::bit_cast<uint64_t>(+"take"), std::bit_cast<uint64_t>(report)}};
  std::array<Bodies, 2> bodies;
  const std::array functions{rule.product_function, rule.score_function};
  for (const LinkedUse which : {kUsesProduct, kUsesScore}) {
    if (functions[which] != nullptr) bodies[which] = Writer(p, *functions[which], source.words).write(is_backward);
  }
  const int uses = int{functions[0] != nullptr} << kUsesProduct | int{functions[1] != nullptr} << kUsesScore |
                   int{rule.computes_terms || rule.has_biases()} << kUsesTerms |
                   int{p.dropout.drops_any()} << kUsesDropout | int{p.sums_deltas} << kUsesExactDeltas |
                   int{rule.mask.defined()} << kUsesMask;
  const auto entry = [&](const char* type, const char* name, const char* parameters, std::string Bodies::* body) {
    return std::string("ENTRY ") + type + " linked_" + name + "(int which, const u64* words, const LinkedPair& at, " +
           parameters + ") {\n  if (which == 0) {\n" + bodies[0].*body + "  } else {\n" + bodies[1].*body + "  }\n" +
           (body == &Bodies::value ? "  return 0;\n}\n" : "}\n");
  };
  using std::to_string;
  source.text =
      "constexpr int kLanes = " + to_string(16 / element_size(p.dtype)) + ", kTeam = " + to_string(team) +
      ", kApart = 1, kIsBackward = " + to_string(int{is_backward}) + ";\n#include \"prelude.cuh\"\n" + kHelpers +
      "ENTRY bool linked_uses(int use) { return " + to_string(uses) +
      " >> use & 1; }\nENTRY int linked_team() { return kTeam; }\n" +
      entry("double", "value", "const double* given", &Bodies::value) +
      entry("void", "prefetch", "bool of_keys", &Bodies::prefetch) +
      entry("void", "gradient", "const double* given, double upstream, int duty, double* gradients, u64* sums",
            &Bodies::gradient) +
      entry("void", "finish", "int duty, int lanes, double factor, u64* sums", &Bodies::finish);
  return source;
}

}  // namespace lacuna::detail
