// UNISONO_TRACE: a timeline of all operations, in the JSON format of Perfetto and Chrome.
#pragma once

#include "diagnostics/flight_recorder.hpp"

namespace unisono {

/// All ranks of job `id` that share `directory` append to one file in it, which is valid JSON
/// between any two writes. Throws if the file cannot be created.
FlightRecorder::Sink open_trace(const std::string& directory, std::uint64_t id, int rank);

}  // namespace unisono
