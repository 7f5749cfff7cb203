#include "lacuna/inspect/detail/folding.h"

#include <algorithm>
#include <cstdint>

namespace lacuna::detail {
namespace {

/// Empty if the op reads no module's parameters. Those of several give "?".
std::string module_read_by(const Tape& tape, const TapeEntry& entry, int depth) {
  std::string found;
  for (const std::size_t input : entry.inputs) {
    const std::string module = module_of(tape.tensors()[input], depth);
    if (!module.empty()) found = found.empty() || found == module ? module : "?";
  }
  return found;
}

}  // namespace

std::string module_of(const TapeTensor& tensor, int depth) {
  if (tensor.producer) return "";
  const std::string& name = tensor.name;
  std::size_t end = 0;
  for (std::size_t begin = 0, dot = 0; depth >= 0 && (dot = name.find('.', begin)) != name.npos; begin = dot + 1) {
    const bool is_index = begin > 0 && name.find_first_not_of("0123456789", begin) == dot;  // As in "blocks.3".
    if (is_index || --depth >= 0) end = dot;
  }
  return name.substr(0, end);
}

std::vector<OpGroup> fold_by_module(const Tape& tape, int depth) {
  std::vector<std::string> modules;
  std::vector<std::size_t> first_reader(tape.tensors().size(), SIZE_MAX);
  for (std::size_t op = 0; op < tape.size(); ++op) {
    modules.push_back(module_read_by(tape, tape[op], depth));
    for (const std::size_t input : tape[op].inputs) first_reader[input] = std::min(first_reader[input], op);
  }
  std::vector<OpGroup> groups;
  for (std::size_t first = 0; first < tape.size(); first = groups.back().last + 1) {
    OpGroup& group = groups.emplace_back(OpGroup{first, first, modules[first] == "?" ? "" : modules[first]});
    const auto is_shortcut = [&](std::size_t input) {
      return tape.tensors()[input].producer >= first && first_reader[input] <= group.last;
    };
    for (std::size_t op = first + 1; !group.module.empty() && op < tape.size(); ++op) {
      if (!modules[op].empty() && modules[op] != group.module) break;
      if (!modules[op].empty() || std::ranges::any_of(tape[op].inputs, is_shortcut)) group.last = op;
    }
  }
  return groups;
}

}  // namespace lacuna::detail
