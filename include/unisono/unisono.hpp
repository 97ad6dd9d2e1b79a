// Unisono: collective communication over shared memory and TCP.
#pragma once

#include "unisono/cpu.hpp"         // IWYU pragma: export
#include "unisono/error.hpp"       // IWYU pragma: export
#include "unisono/group.hpp"       // IWYU pragma: export
#include "unisono/memory.hpp"      // IWYU pragma: export
#include "unisono/options.hpp"     // IWYU pragma: export
#include "unisono/rendezvous.hpp"  // IWYU pragma: export
#include "unisono/store.hpp"       // IWYU pragma: export
#include "unisono/types.hpp"       // IWYU pragma: export
#include "unisono/work.hpp"        // IWYU pragma: export
