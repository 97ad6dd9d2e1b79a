#pragma once

namespace unisono::os {

/// Whether the processor has AES instructions.
bool has_aes_instructions();

}  // namespace unisono::os
