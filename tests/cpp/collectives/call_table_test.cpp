#include <gtest/gtest.h>

#include "protocol/signature.hpp"

namespace unisono::testing {
namespace {

TEST(CallTable, DescribesEveryKindAndInvalidOnes) {
  for (unsigned index = 0; index < 256; ++index) {
    const auto kind = static_cast<CallKind>(index);
    const std::string_view name = get_call_name(kind);
    EXPECT_EQ(name == "an unknown operation", index >= call_kind_count);
    if (kind > CallKind::all_to_all && is_collective(kind)) continue;  // Not listed below.
    EXPECT_EQ(is_reduction(kind), name.contains("reduce")) << name;
    EXPECT_EQ(is_rooted(kind),
              name == "reduce" || name == "broadcast" || name == "gather" || name == "scatter");
  }
  EXPECT_EQ(get_call_name(static_cast<CallKind>(8)), "all_to_all");  // Wire values are fixed.
  EXPECT_EQ(get_call_name(CallKind::agree), "agree");
}

TEST(CallTable, LargestValuesFitTheSignature) {
  const Signature signature{static_cast<CallKind>(collective_count - 1),
                            static_cast<DataType>(data_type_count - 1),
                            static_cast<ReduceOp>(reduce_op_count - 1),
                            Extent::pairwise,
                            true,
                            7,
                            (1U << format_bit_count) - 1,
                            Signature::max_extent};
  FrameHeader header;
  signature.write_to(header);
  EXPECT_TRUE(Signature::read_from(header) == signature);
}

}  // namespace
}  // namespace unisono::testing
