#pragma once

#include <type_traits>

namespace lacuna::detail {

/// Each includes those before it.
enum class InstructionSet { baseline, avx2, avx512, avx512_bf16, amx };

/// The processor's best. Tests lower it. Highway would tell it only from a shared library.
InstructionSet& instruction_set();

inline bool multiplies_bf16() { return instruction_set() >= InstructionSet::avx512_bf16; }

/// A version that was not compiled is null.
template <class Function>
Function* best_version(Function* baseline, std::type_identity_t<Function*> avx2,
                       std::type_identity_t<Function*> avx512) {
  const InstructionSet best = instruction_set();
  if (best >= InstructionSet::avx512 && avx512 != nullptr) return avx512;
  return best >= InstructionSet::avx2 && avx2 != nullptr ? avx2 : baseline;
}

}  // namespace lacuna::detail
