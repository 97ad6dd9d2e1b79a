// Lets the ranks of a job agree on the secret of rank 0's store, through a store that is trusted
// for integrity but that others may read, such as torchrun's.
#pragma once

#include "config/settings.hpp"
#include "store/bootstrap_deadline.hpp"
#include "unisono/store.hpp"

namespace unisono {

/// Each rank publishes a new public key, and rank 0 encrypts the secret to each of them. If any
/// rank has a token, all return get_user_secret() instead, so that `store` need not be trusted.
std::string agree_on_secret(Store& store, int rank, int size, const Settings& settings,
                            BootstrapDeadline& deadline);

}  // namespace unisono
