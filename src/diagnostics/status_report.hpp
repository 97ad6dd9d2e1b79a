// A rank's reply to `unisono status`.
#pragma once

#include "diagnostics/flight_recorder.hpp"

namespace unisono {

/// A JSON object of a few kilobytes, with the lists "pending" and "recent".
std::string build_status_report(std::vector<PendingOperation> pending,
                                const FlightRecorder& recorder);

}  // namespace unisono
