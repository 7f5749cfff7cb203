#include <algorithm>
#include <bit>
#include <sstream>

#include "lacuna/ops/fuse/kernel.h"

namespace lacuna::detail::fusion {
namespace {

using Kind = Instruction::Kind;

template <class... Parts>
void write(std::ostream& stream, const Parts&... parts) {
  (stream << ... << parts);
}

class Writer {
 public:
  Writer(const Kernel& kernel, void* report) : kernel_(kernel), teams_(kernel), report_(report) {
    for (std::ostream* stream : {&parameters_, &before_, &body_, &after_}) stream->imbue(std::locale::classic());
  }

  Source write_all() && {
    write_loop();
    // Loads come first, so that they are all under way before anything waits for one.
    for (const bool early : {true, false}) {
      for (int i = 0; i < std::ssize(kernel_.body); ++i) {
        if (early == (kernel_.body[i].kind == Kind::load || kernel_.body[i].kind == Kind::inside)) write_instruction(i);
      }
    }
    using std::to_string;
    return {"constexpr int kLanes = " + to_string(teams_.lanes) + ", kTeam = " + to_string(teams_.size) +
                ", kBlock = " + to_string(teams_.block) + ", kApart = " + to_string(apart_) +
                ";\n#include \"prelude.cuh\"\n" + "extern \"C\" __global__ void __launch_bounds__(kBlock) fused(" +
                parameters_.str() + ") {\n" + before_.str() +
                "  for (i64 first = 0; first < inner; first += parts) {\n" + body_.str() + "  }\n" + after_.str() +
                "}\n",
            std::move(arguments_)};
  }

 private:
  template <class Word, class... Declaration>
  void parameter(Word word, const Declaration&... declaration) {
    write(parameters_, arguments_.empty() ? "" : ", ", declaration...);
    arguments_.push_back(std::bit_cast<std::uint64_t>(word));
  }

  template <class... Parts>
  void line(const Parts&... parts) {
    write(body_, "    ", parts..., '\n');
  }

  /// Finds the thread's columns and, in each round of the loop, its row. Every thread runs every round, since those of
  /// a warp exchange values; `is_row` and `live` say whether there is anything for it to do.
  void write_loop() {
    const auto [parts, chunks] = teams_.split;
    parameter(teams_.count, "i64 teams"), parameter(parts, "i64 parts"), parameter(chunks, "i64 chunks");
    parameter(kernel_.inner, "i64 inner"), parameter(kernel_.columns, "i64 columns");
    write(before_, "  wait_for_earlier_kernels();\n");
    write(before_, "  const i64 team = (i64)blockIdx.x * (kBlock / kTeam) + threadIdx.x / kTeam;\n  i64 rest = team;\n",
          "  const i64 chunk = ", chunks == 1 ? "0" : "take_digit(rest, chunks)", ", slot = rest;\n",
          "  const i64 column = chunk * kTeam * kLanes + threadIdx.x % kTeam", apart_ == 1 ? " * kLanes;\n" : ";\n",
          kernel_.outer == 1 ? "  const i64 part = rest, outer = 0;\n"
                             : "  const i64 part = take_digit(rest, parts), outer = rest;\n");
    line("const bool is_row = team < teams && first + part < inner;");
    line("bool live[kLanes]; EACH live[j] = is_row && column", has_tail() ? " + j * kApart" : "", " < columns;");
    line("i64 i0 = outer * inner + first + part;");
    for (int dim = static_cast<int>(kernel_.sizes.size()) - 2; dim > 0; --dim) {
      parameter(kernel_.sizes[dim], "i64 size", dim);
      line("const i64 i", dim, " = take_digit(i0, size", dim, ");");
    }
  }

  bool has_tail() const { return kernel_.columns % teams_.lanes != 0; }

  /// Whether all of a thread's columns begin at a multiple of `unit`, and follow one another.
  bool is_aligned(const Affine& at, int64_t first, int64_t unit) const {
    return apart_ == 1 && at.strides[-1] == 1 && first % unit == 0 &&
           std::all_of(at.strides.begin(), at.strides.end() - 1, [&](int64_t stride) { return stride % unit == 0; });
  }

  /// Declares the instruction's position `at` in the thread's first column, and returns the stride between columns.
  std::string write_position(int i) {
    const Instruction& instruction = kernel_.body[i];
    const Affine& at = instruction.at;
    const std::string name = std::to_string(i);
    if (instruction.kind == Kind::inside) {
      parameter(at.offset, "i64 base", i);
    } else {
      parameter(address_of(instruction), instruction.kind == Kind::store ? "" : "const ", instruction.dtype, "* base",
                i);
    }
    std::string sum = "base" + name, stride;
    for (int dim = 0; dim < std::ssize(at.strides); ++dim) {
      stride = at.strides[dim] > 1 ? "stride" + name + '_' + std::to_string(dim) : std::to_string(at.strides[dim]);
      if (at.strides[dim] > 1) parameter(at.strides[dim], "i64 ", stride);
      if (at.strides[dim] == 0) continue;
      sum += dim + 1 == std::ssize(at.strides) ? " + column" : " + i" + std::to_string(dim);
      if (at.strides[dim] > 1) sum += " * " + stride;
    }
    line("const auto at", i, " = ", sum, ";");
    return stride;
  }

  /// For a piece of a join, this may lie before the array.
  static int64_t address_of(const Instruction& array) {
    return std::bit_cast<int64_t>(array.data) + array.at.offset * element_size(array.dtype);
  }

  /// Whether the array moves in words of 16 bytes, or of 8 if that is all that a thread has of it.
  const char* is_packed(const Instruction& array) const {
    const int64_t size = element_size(array.dtype), unit = std::min<int64_t>(teams_.lanes, 16 / size);
    return address_of(array) % size == 0 && is_aligned(array.at, address_of(array) / size, unit) ? "true" : "false";
  }

  std::string value(int i) const { return 'v' + std::to_string(i) + (kernel_.body[i].per_row ? "" : "[j]"); }

  /// Whether the thread is to touch memory for the instruction.
  std::string guard(const Instruction& instruction) const {
    return (instruction.per_row ? "is_row" : "live[j]") +
           (instruction.mask == kNone ? "" : " && " + value(instruction.mask));
  }

  template <class... Parts>
  void define(int i, const Parts&... expression) {
    const DType type = kernel_.body[i].kind == Kind::inside ? DType::boolean : held_as(kernel_.body[i].dtype);
    if (kernel_.body[i].per_row) return line("const ", type, " v", i, " = ", expression..., ";");
    line(type, " v", i, "[kLanes]; EACH v", i, "[j] = ", expression..., ";");
  }

  void write_instruction(int i) {
    const Instruction& instruction = kernel_.body[i];
    const DType dtype = instruction.dtype, held = held_as(dtype);
    const std::string stride = instruction.at.strides.empty() ? "" : write_position(i);
    const std::string at = "at" + std::to_string(i) + (instruction.per_row ? "" : " + j * kApart * " + stride);
    const int first = instruction.inputs[0];
    switch (instruction.kind) {
      case Kind::number: return parameter(instruction.bits, dtype, " v", i);
      case Kind::inside: {
        parameter(instruction.size, "u64 bound", i);
        const bool is_even = is_aligned(instruction.at, instruction.at.offset, teams_.lanes) &&
                             instruction.size % teams_.lanes == 0;  // No thread's columns straddle an edge.
        return define(i, "(u64)(", is_even ? "at" + std::to_string(i) : at, ") < bound", i,
                      instruction.mask == kNone ? "" : " && " + value(instruction.mask));
      }
      case Kind::load:
        if (instruction.per_row) return define(i, guard(instruction), " ? widen(*at", i, ") : 0");
        return line(held, " v", i, "[kLanes]; load<", is_packed(instruction), ">(v", i, ", at", i, ", ", stride,
                    ", [&](int j) { return ", guard(instruction), "; });");
      case Kind::look_up:
        parameter(instruction.size, "i64 bound", i), parameter(instruction.step, "i64 step", i);
        parameter(instruction.op, "i64 op", i), parameter(report_, "i64* report", i);
        return define(i, guard(instruction), " && check(", value(first), ", bound", i, ", op", i, ", report", i,
                      ") ? widen(*(", at, " + ", value(first), " * step", i, ")) : 0");
      case Kind::apply: {
        std::string inputs;
        for (const int input : instruction.inputs) inputs += input == kNone ? "" : ", " + value(input);
        return define(i, name_of(instruction.formula), "_of<", dtype, ">(", inputs.substr(2), ")");
      }
      case Kind::convert: return define(i, "rounded<", dtype, ">(", value(first), ")");
      case Kind::spread: return define(i, value(first));
      case Kind::reduce: return define(i, "reduce<", name_of(instruction.how), ">(v", first, ", live)");
      case Kind::store:
        if (instruction.per_row)
          return line("if (is_row && column == 0) *at", i, " = cast<", dtype, ">(v", first, ");");
        return line("store<", is_packed(instruction), ">(at", i, ", v", first, ", live);");
      case Kind::accumulate: return write_accumulate(i);
    }
  }

  void write_accumulate(int i) {
    const Instruction& sums = kernel_.body[i];
    const char* how = name_of(sums.how);
    parameter(sums.data, sums.dtype, "* base", i);
    write(before_, "  ", sums.dtype, " v", i, "[kLanes]; EACH v", i, "[j] = start<", how, ", ", sums.dtype, ">();\n");
    line("EACH if (live[j]) v", i, "[j] = combine<", how, ">(v", i, "[j], ", value(sums.inputs[0]), ");");
    write(after_, "  {\n    bool live[kLanes]; EACH live[j] = team < teams && column + j * kApart < columns;\n");
    if (sums.per_row) {
      write(after_, "    const auto total = reduce<", how, ">(v", i, ", live);\n",
            "    if (team < teams && threadIdx.x % kTeam == 0) base", i, "[team] = total;\n  }\n");
    } else {
      write(after_, "    store<", has_tail() ? "false" : "true", ">(base", i, " + slot * columns + column, v", i,
            ", live);\n  }\n");
    }
  }

  const Kernel& kernel_;
  const Teams teams_;
  /// Where rows do not begin on whole words, neighbouring threads take neighbouring columns.
  const int apart_ = has_tail() && kernel_.sizes.size() > 1 ? teams_.size : 1;
  void* const report_;
  std::ostringstream parameters_, before_, body_, after_;
  std::vector<std::uint64_t> arguments_;
};

}  // namespace

Teams::Teams(const Kernel& kernel) {
  constexpr int kWarp = 32, kBlock = 128;
  // A row's team follows from its length alone, so its sum comes to the same in every kernel.
  const bool holds_rows = kernel.has(Kind::reduce);
  lanes = holds_rows && kernel.columns > kLongestRow / 4 ? 16 : 8;
  const int64_t threads = ceil_div(kernel.columns, lanes);
  const auto wanted = static_cast<unsigned>(holds_rows ? threads : std::min<int64_t>(threads, kBlock));
  size = static_cast<int>(wanted <= kWarp ? std::bit_ceil(wanted) : round_up(wanted, kWarp));
  block = size <= kWarp ? kBlock : size;
  split = {kernel.inner, ceil_div(threads, size)};
  if (kernel.has(Kind::accumulate)) {
    // Just enough threads to fill a large GPU, since each writes its own sums.
    constexpr int64_t kThreads = 1 << 17, kLeastRows = 4;
    split.parts = std::min(ceil_div(kThreads, kernel.outer * split.chunks * size), ceil_div(kernel.inner, kLeastRows));
  }
  count = kernel.outer * split.parts * split.chunks;
}

Source write_source(const Kernel& kernel, void* report) { return Writer(kernel, report).write_all(); }

}  // namespace lacuna::detail::fusion
