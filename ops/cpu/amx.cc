#include "lacuna/ops/cpu/amx.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "lacuna/tensor/detail/instruction_set.h"

namespace lacuna::detail::cpu {
namespace {

thread_local bool has_tiles = false;

}  // namespace

bool AmxScope::is_open() { return has_tiles; }

#ifdef __x86_64__
namespace {

constexpr int64_t kSide = 16;

/// It is asked only when a product needs it, since from then on the program's signal stacks must be larger. Linux
/// refuses if one is too small already.
bool is_permitted() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}

// The compilers' intrinsics for these do not all say that they touch memory.

template <int kTile>
void load(const float* from, int64_t pitch) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(pitch), "i"(kTile) : "memory");
}

template <int kTile>
void store(void* to, int64_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(pitch), "i"(kTile) : "memory");
}

/// Registers 0 to 3 have a square of sums, 4 and 5 its rows of a, and 6 and 7 its columns of b.
template <int kRows, int kColumns>
void multiply_square(const AmxProduct& p, int64_t row, int64_t column) {
  const auto for_sums = [](const auto& body) {
    body.template operator()<0, 0>();
    if constexpr (kColumns == 2) body.template operator()<0, 1>();
    if constexpr (kRows == 2) body.template operator()<1, 0>();
    if constexpr (kRows == 2 && kColumns == 2) body.template operator()<1, 1>();
  };
  const auto [c, a, b, c_pitch, a_pitch, b_pitch, rows, depth, columns, adds] = p;
  const auto sums = [corner = c + row * c_pitch + column, pitch = c_pitch](int i, int j) {
    return corner + kSide * (i * pitch + j);
  };
  for_sums([&]<int kRow, int kColumn>() {
    if (p.adds) return load<2 * kRow + kColumn>(sums(kRow, kColumn), p.c_pitch);
    asm volatile("tilezero %%tmm%c0" ::"i"(2 * kRow + kColumn));
  });
  const float *left = a + row * a_pitch, *right = b + column;
  for (int64_t step = 0; step < depth; step += kSide, left += kSide, right += kSide * b_pitch) {
    for_sums([=, down = a_pitch, across = b_pitch]<int kRow, int kColumn>() {
      if constexpr (kColumn == 0) load<4 + kRow>(left + kRow * kSide * down, down);
      if constexpr (kRow == 0) load<6 + kColumn>(right + kColumn * kSide, across);
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(2 * kRow + kColumn), "i"(4 + kRow), "i"(6 + kColumn));
    });
  }
  for_sums([&]<int kRow, int kColumn>() { store<2 * kRow + kColumn>(sums(kRow, kColumn), p.c_pitch); });
}

}  // namespace

AmxScope::AmxScope(bool is_wanted) {
  if (!is_wanted || instruction_set() != InstructionSet::amx || !is_permitted()) return;
  struct alignas(64) Layout {
    std::array<std::uint8_t, 16> palette{1};
    std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<std::uint8_t, 16> rows{kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
  };
  static constexpr Layout kLayout;
  asm volatile("ldtilecfg %0" ::"m"(kLayout));
  has_tiles = true;
}

AmxScope::~AmxScope() {
  if (has_tiles) asm volatile("tilerelease");
  has_tiles = false;
}

void AmxProduct::run() const {
  for (int64_t column = 0; column < columns; column += 2 * kSide) {
    const bool is_wide = column + kSide < columns;
    int64_t row = 0;
    for (; row + kSide < rows; row += 2 * kSide)
      (is_wide ? multiply_square<2, 2> : multiply_square<2, 1>)(*this, row, column);
    if (row < rows) (is_wide ? multiply_square<1, 2> : multiply_square<1, 1>)(*this, row, column);
  }
}
#else
AmxScope::AmxScope(bool /*is_wanted*/) {}
AmxScope::~AmxScope() = default;
#endif

}  // namespace lacuna::detail::cpu
