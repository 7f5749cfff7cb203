#pragma once

#include <string>

namespace lacuna::detail::fusion {

/// The code of a source from write_source(), for a GPU of this architecture (90 for Hopper). It needs no GPU. Results
/// are kept in the folder LACUNA_CACHE, or else in lacuna/kernels in the user's cache folder, if that can be done.
std::string compile(const std::string& source, int architecture);

}  // namespace lacuna::detail::fusion
