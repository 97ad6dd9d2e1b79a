// If the source and the destination are dense along different dimensions, as with a transposed or
// channels-last view, a plain loop uses one element of each cache line. That case is tiled.
#include "staging/strided_copy.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "staging/scratch.hpp"

namespace unisono::python {
namespace {

constexpr std::int64_t tile_size = 256;
constexpr std::int64_t prefetch_distance = 8;  // In columns of the source.
constexpr std::int64_t min_tiled_size = 16;

struct Dimension {
  std::int64_t size;
  std::int64_t destination_stride;  // In bytes.
  std::int64_t source_stride;
};

// A tile's rows are too short for the hardware prefetcher.
void prefetch([[maybe_unused]] const std::byte* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

// Calls `copy(destination, source)` for each index of `dimensions`.
template <class Copy>
void for_each_index(std::span<const Dimension> dimensions, std::byte* destination,
                    const std::byte* source, const Copy& copy) {
  if (dimensions.empty()) return copy(destination, source);
  const auto [size, destination_stride, source_stride] = dimensions[0];
  if (dimensions.size() == 1) {
    for (std::int64_t i = 0; i < size; ++i)
      copy(destination + i * destination_stride, source + i * source_stride);
    return;
  }
  for (std::int64_t i = 0; i < size; ++i) {
    for_each_index(dimensions.subspan(1), destination + i * destination_stride,
                   source + i * source_stride, copy);
  }
}

// A tile passes through a padded buffer, since rows a power of two apart would evict each other.
template <class T>
constexpr std::int64_t tile_pitch = tile_size + 64 / sizeof(T);

// Transposes a square with one row for each of `Lanes`, which fill a vector register.
template <class T, int... Lanes>
void transpose_square(std::byte* destination, std::int64_t stride, const T* tile,
                      std::integer_sequence<int, Lanes...> /*lanes*/) {
  constexpr int side = sizeof...(Lanes);
#ifdef __GNUC__
  struct Row {
    T lanes [[gnu::vector_size(16)]];
  };
  std::array<Row, side> rows;
  for (int i = 0; i < side; ++i) std::memcpy(&rows[i], tile + i * tile_pitch<T>, sizeof(Row));
  // Each round interleaves the first half of the rows with the second.
  for (int round = 1; round < side; round *= 2) {
    const auto previous = rows;
    for (int i = 0; i < side / 2; ++i) {
      const auto a = previous[i].lanes;
      const auto b = previous[i + side / 2].lanes;
      rows[2 * i] = {__builtin_shufflevector(a, b, (Lanes / 2 + Lanes % 2 * side)...)};
      rows[2 * i + 1] = {__builtin_shufflevector(a, b, ((side + Lanes) / 2 + Lanes % 2 * side)...)};
    }
  }
#else
  std::array<std::array<T, side>, side> rows;
  for (int i = 0; i < side; ++i) rows[i] = {tile[Lanes * tile_pitch<T> + i]...};
#endif
  for (int i = 0; i < side; ++i) std::memcpy(destination + i * stride, &rows[i], sizeof rows[i]);
}

template <class T>
void write_transposed(std::byte* destination, std::int64_t stride, const T* tile,
                      std::int64_t row_count, std::int64_t column_count) {
  constexpr int side = 16 / sizeof(T);
  constexpr std::int64_t element_bytes = sizeof(T);
  const std::int64_t aligned_rows = row_count / side * side;
  const std::int64_t aligned_columns = column_count / side * side;
  for (std::int64_t i = 0; i < aligned_rows; i += side) {
    for (std::int64_t j = 0; j < aligned_columns; j += side) {
      // Four squares cover one cache line of each row, so each requests a quarter of some later
      // rows.
      const std::int64_t later_row = i + 4 * side;
      for (std::int64_t a = j / side % 4; a < side && later_row + a < row_count; a += 4)
        prefetch(destination + (later_row + a) * stride + j * element_bytes);
      transpose_square(destination + i * stride + j * element_bytes, stride,
                       tile + j * tile_pitch<T> + i, std::make_integer_sequence<int, side>());
    }
  }
  for (std::int64_t i = 0; i < row_count; ++i) {
    for (std::int64_t j = i < aligned_rows ? aligned_columns : 0; j < column_count; ++j)
      std::memcpy(destination + i * stride + j * element_bytes, tile + j * tile_pitch<T> + i,
                  sizeof(T));
  }
}

// The source is dense along `rows`, and the destination along `columns`.
template <class T>
void transpose(std::byte* destination, const std::byte* source, Dimension rows, Dimension columns,
               T* tile) {
  for (std::int64_t top = 0; top < rows.size; top += tile_size) {
    const std::int64_t row_count = std::min(tile_size, rows.size - top);
    for (std::int64_t left = 0; left < columns.size; left += tile_size) {
      const std::int64_t column_count = std::min(tile_size, columns.size - left);
      for (std::int64_t j = 0; j < column_count; ++j) {
        const std::byte* column =
            source + (left + j) * columns.source_stride + top * rows.source_stride;
        const std::size_t column_bytes = row_count * sizeof(T);
        if (j + prefetch_distance < column_count) {
          for (std::size_t offset = 0; offset < column_bytes; offset += 64)
            prefetch(column + prefetch_distance * columns.source_stride + offset);
        }
        std::memcpy(tile + j * tile_pitch<T>, column, column_bytes);
      }
      write_transposed(
          destination + top * rows.destination_stride + left * columns.destination_stride,
          rows.destination_stride, tile, row_count, column_count);
    }
  }
}

template <class T>
void copy_elements(std::vector<Dimension>& dimensions, std::byte* destination,
                   const std::byte* source) {
  const auto find_dense = [&](std::int64_t Dimension::* stride) {
    return std::ranges::find_if(dimensions, [&](const Dimension& dimension) {
      return dimension.*stride == sizeof(T) && dimension.size >= min_tiled_size;
    });
  };
  const auto source_dense = find_dense(&Dimension::source_stride);
  const auto destination_dense = find_dense(&Dimension::destination_stride);
  if (source_dense == dimensions.end() || destination_dense == dimensions.end() ||
      source_dense == destination_dense) {
    return for_each_index(
        dimensions, destination, source,
        [](std::byte* to, const std::byte* from) { std::memcpy(to, from, sizeof(T)); });
  }
  const Dimension rows = *source_dense;
  const Dimension columns = *destination_dense;
  source_dense->size = destination_dense->size = 0;
  std::erase_if(dimensions, [](const Dimension& dimension) { return dimension.size == 0; });
  const Scratch tile =
      allocate_scratch(std::min(tile_size, columns.size) * tile_pitch<T> * sizeof(T));
  for_each_index(dimensions, destination, source, [&](std::byte* to, const std::byte* from) {
    transpose(to, from, rows, columns, reinterpret_cast<T*>(tile.get()));
  });
}

void copy_view(const StridedView& view, std::byte* destination, const std::byte* source,
               bool is_packing) {
  if (view.get_element_count() == 0) return;
  // Innermost first. Dimensions that are dense in the view too become part of the element.
  std::vector<Dimension> dimensions;
  auto block_bytes = static_cast<std::int64_t>(view.element_bytes);
  std::int64_t packed_stride = block_bytes;
  for (std::size_t axis = view.sizes.size(); axis-- > 0; packed_stride *= view.sizes[axis]) {
    const std::int64_t size = view.sizes[axis];
    const std::int64_t stride = view.strides[axis];
    if (size == 1) continue;
    if (dimensions.empty() && stride == block_bytes) {
      block_bytes *= size;
    } else if (!dimensions.empty() &&
               stride == dimensions.back().size * dimensions.back().source_stride) {
      dimensions.back().size *= size;
    } else {
      dimensions.push_back({size, packed_stride, stride});
    }
  }
  std::ranges::reverse(dimensions);
  if (!is_packing) {
    for (Dimension& dimension : dimensions)
      std::swap(dimension.source_stride, dimension.destination_stride);
  }
  switch (block_bytes) {
    case 1:
      return copy_elements<std::uint8_t>(dimensions, destination, source);
    case 2:
      return copy_elements<std::uint16_t>(dimensions, destination, source);
    case 4:
      return copy_elements<std::uint32_t>(dimensions, destination, source);
    case 8:
      return copy_elements<std::uint64_t>(dimensions, destination, source);
    default:
      for_each_index(dimensions, destination, source, [&](std::byte* to, const std::byte* from) {
        std::memcpy(to, from, static_cast<std::size_t>(block_bytes));
      });
  }
}

}  // namespace

std::size_t StridedView::get_element_count() const {
  std::size_t count = 1;
  for (const std::int64_t size : sizes) count *= static_cast<std::size_t>(size);
  return count;
}

std::size_t StridedView::get_tile_span_bytes() const {
  std::size_t index_bytes = element_bytes;
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    if (sizes[axis] > 1 && std::cmp_equal(strides[axis], element_bytes))
      return index_bytes * static_cast<std::size_t>(std::min(tile_size, sizes[axis]));
    index_bytes *= static_cast<std::size_t>(sizes[axis]);
  }
  return element_bytes;
}

// Each part is a run of indices of the outermost axis that the range allows. The bytes of an
// element are one more axis, since a range may begin or end within one.
std::vector<StridedView> StridedView::split_range(std::size_t offset, std::size_t size) const {
  std::vector<StridedView> parts;
  for (const std::size_t end = offset + size; offset < end;) {
    StridedView& part = parts.emplace_back(data, 1, sizes, strides);
    part.sizes.push_back(static_cast<std::int64_t>(element_bytes));
    part.strides.push_back(1);
    std::size_t index_bytes = get_byte_count();
    for (std::size_t axis = 0;; ++axis) {
      const auto axis_size = static_cast<std::size_t>(part.sizes[axis]);
      index_bytes /= axis_size;
      const std::size_t index = offset / index_bytes % axis_size;
      const std::size_t count =
          offset % index_bytes == 0 ? std::min(axis_size - index, (end - offset) / index_bytes) : 0;
      part.data += static_cast<std::int64_t>(index) * part.strides[axis];
      part.sizes[axis] = static_cast<std::int64_t>(std::max<std::size_t>(count, 1));
      if (count != 0) break;
    }
    offset += part.get_byte_count();
  }
  return parts;
}

bool StridedView::repeats_elements() const {
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] > 1 && strides[axis] == 0) return get_element_count() != 0;
  }
  return false;
}

void pack_view(const StridedView& view, std::byte* packed) {
  copy_view(view, packed, view.data, /*is_packing=*/true);
}

void unpack_view(const std::byte* packed, const StridedView& view) {
  copy_view(view, view.data, packed, /*is_packing=*/false);
}

}  // namespace unisono::python
