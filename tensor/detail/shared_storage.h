#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

// Memory that another library knows of may come in again, even from a third one. It then gets the Storage that it
// has already, so that the tape sees a write through either tensor.

namespace lacuna::detail {

class Storage;

void note_lent(const std::shared_ptr<Storage>& storage);

/// The living storage that has been lent or borrowed with some of these bytes, or else a new one that owns nothing.
/// It is an Error if there are two. `bytes` is not 0.
std::shared_ptr<Storage> storage_for(std::byte* data, int64_t bytes);

}  // namespace lacuna::detail
