#include "lacuna/ops/einsum.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <string>

#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/matmul.h"

namespace lacuna {

using namespace detail;
using std::string;

namespace {

/// The labels of the dimensions that "..." stands for are the last of these.
constexpr std::string_view kUnnamed = "!#$%&()*+/:;";
static_assert(kUnnamed.size() == kMaxRank);

bool has(std::string_view labels, char label) { return labels.find(label) != string::npos; }

string filtered(string labels, std::string_view others, bool keeps_shared) {
  std::erase_if(labels, [&](char label) { return has(others, label) != keeps_shared; });
  return labels;
}
string shared(const string& labels, std::string_view others) { return filtered(labels, others, true); }
string without(const string& labels, std::string_view others) { return filtered(labels, others, false); }

/// A subscript's letters, with `unnamed` labels in place of its "...".
string labels_in(const string& subscript, std::ptrdiff_t unnamed) {
  string labels = subscript;
  const std::size_t dots = labels.find("...");
  if (dots != string::npos) labels.erase(dots, 3);
  require(std::ranges::all_of(labels, [](unsigned char label) { return label < 128 && std::isalpha(label) != 0; }),
          "the subscript ", subscript, " may hold only letters and one ...");
  if (dots != string::npos && unnamed > 0) labels.insert(dots, kUnnamed.substr(kMaxRank - unnamed));
  return labels;
}

/// A tensor with a label for each dimension.
struct Term {
  int dim(char label) const { return static_cast<int>(labels.find(label)); }

  Shape shape_of(const string& some) const {
    Shape shape;
    for (const char label : some) shape.push_back(x.size(dim(label)));
    return shape;
  }

  Tensor in_order(const string& order) const {
    Dims dims;
    for (const char label : order) dims.push_back(dim(label));
    return permute(x, dims);
  }

  /// Each group of labels as one dimension.
  Tensor grouped(const string& batch, const string& rows, const string& columns) const {
    return reshape(in_order(batch + rows + columns),
                   {shape_of(batch).numel(), shape_of(rows).numel(), shape_of(columns).numel()});
  }

  /// Sums over the others.
  Term keeping(const string& needed) const {
    Dims dims;
    for (const char label : without(labels, needed)) dims.push_back(dim(label));
    return {dims.empty() ? x : sum(x, dims), shared(labels, needed)};
  }

  /// Takes the diagonal of two dimensions that have one label.
  void merge_repeats() {
    for (int later = x.dim() - 1; later > 0; --later) {
      const int first = dim(labels[later]);
      if (first == later) continue;
      const int64_t size = x.size(first);
      require(x.size(later) == size, labels[later], " stands for the sizes ", size, " and ", x.size(later));
      x = slice(flatten(transpose(x, first + 1, later), first, first + 1), first, 0, INT64_MAX, size + 1);
      std::swap(labels[first + 1], labels[later]);
      labels.erase(first + 1, 1);
    }
  }

  Tensor x;
  string labels;
};

Term contracted(Term a, Term b, const string& needed) {
  a = a.keeping(needed + b.labels);
  b = b.keeping(needed + a.labels);
  const string both = shared(a.labels, b.labels), batch = shared(both, needed), inner = without(both, needed);
  const string rows = without(a.labels, both), columns = without(b.labels, both);
  const Tensor left = a.grouped(batch, rows, inner), right = b.grouped(batch, inner, columns);
  return {reshape(inner.empty() ? left * right : matmul(left, right),
                  concatenated(a.shape_of(batch + rows), b.shape_of(columns))),
          batch + rows + columns};
}

/// A dimension of size 1 that another operand has in full says nothing, and is dropped.
void drop_broadcast_dimensions(std::vector<Term>& terms) {
  std::map<char, int64_t> sizes;
  for (const Term& term : terms) {
    for (const char label : term.labels) {
      const int64_t size = term.x.size(term.dim(label));
      if (size == 1) continue;
      const int64_t known = sizes.emplace(label, size).first->second;
      require(known == size, has(kUnnamed, label) ? "..." : string{label}, " stands for the sizes ", known, " and ",
              size);
    }
  }
  for (Term& term : terms) {
    for (int dim = term.x.dim() - 1; dim >= 0; --dim) {
      if (term.x.size(dim) != 1 || !sizes.contains(term.labels[dim])) continue;
      term.x = squeeze(term.x, dim);
      term.labels.erase(dim, 1);
    }
  }
}

}  // namespace

Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands, SourceLocation location) {
  const OpScope scope("einsum", location);
  const string plain = without(string(equation), " "), inputs = plain.substr(0, plain.find("->"));
  require(std::ranges::count(inputs, ',') + 1 == std::ssize(operands), "the equation ", equation, " is not for ",
          operands.size(), " operands");
  std::vector<Term> terms;
  string all;
  for (std::size_t begin = 0; const Tensor& x : operands) {
    require_float(x, "an operand");
    require_alike(operands[0], "the first operand", x, "another");
    const string subscript = inputs.substr(begin, inputs.find(',', begin) - begin);
    begin += subscript.size() + 1;
    const string labels = labels_in(subscript, x.dim() - std::ssize(without(subscript, ".")));
    require(std::ssize(labels) == x.dim(), "the subscript ", subscript, " does not suit the shape ", x.shape());
    all += labels;
    // Partial results are not rounded to 16 bits.
    terms.push_back({operands.size() > 2 ? widened(x) : x, labels});
    terms.back().merge_repeats();
  }
  drop_broadcast_dimensions(terms);

  string subscript = without(all, kUnnamed);
  std::erase_if(subscript, [&](char label) { return std::ranges::count(all, label) > 1; });
  std::ranges::sort(subscript);
  subscript = inputs == plain ? "..." + subscript : plain.substr(inputs.size() + 2);
  const string output = labels_in(subscript, std::ssize(shared(string(kUnnamed), all)));
  for (const char label : output) {
    require(has(all, label), "the result has ", label, ", which no operand has");
    require(std::ranges::count(output, label) == 1, "the result has ", label, " twice");
  }

  Term result = terms[0];
  for (std::size_t next = 1; next < terms.size(); ++next) {
    string needed = output;
    for (std::size_t later = next + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = contracted(result, terms[next], needed);
  }
  const Tensor out = to(result.keeping(output).in_order(output), operands[0].dtype());
  return terms.size() == 1 ? clone(out) : owning(out);
}

}  // namespace lacuna
