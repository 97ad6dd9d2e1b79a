#include <nanobind/stl/optional.h>

#include <format>

#include "arrays/call.hpp"
#include "objects/exchange.hpp"
#include "objects/operations.hpp"
#include "objects/reduction.hpp"
#include "objects/serialization.hpp"

namespace unisono::python::objects {
namespace {

using nb::handle;

enum class Name : std::uint8_t {
  broadcast,
  scatter,
  all_to_all,
  all_gather,
  gather,
  all_reduce,
  reduce,
  scan,
  exclusive_scan
};

struct Descriptor {
  const char* name;
  Pattern pattern;
};

// In the order of Name.
constexpr auto descriptors = std::to_array<Descriptor>({
    {"broadcast_object", Pattern::broadcast},
    {"scatter_object", Pattern::scatter},
    {"all_to_all_object", Pattern::all_to_all},
    {"all_gather_object", Pattern::all_gather},
    {"gather_object", Pattern::gather},
    {"all_reduce_object", Pattern::all_gather},
    {"reduce_object", Pattern::gather},
    {"scan_object", Pattern::all_gather},
    {"exclusive_scan_object", Pattern::all_gather},
});

constexpr const Descriptor& get_descriptor(Name name) {
  return descriptors[std::to_underlying(name)];
}

std::string describe_call(int rank, const CallIdentity& call) {
  std::string text = std::format("rank {}: {}", rank, descriptors.at(call.name_index).name);
  if (call.name_index >= std::to_underlying(Name::all_reduce))
    text += std::format(", {}", ObjectReduction::get_name(call.op_index));
  return call.root < 0 ? text : std::format("{}, root {}", text, call.root);
}

class ObjectCollective {
 public:
  /// `root` is unset if the collective has none.
  ObjectCollective(PyGroup& group, Name name, std::optional<int> root, Seconds timeout)
      : group_(*group.get()),
        name_(name),
        operation_(get_descriptor(name).name),
        root_(root.value_or(-1)),
        options_(arrays::PyCall(operation_, false, timeout).options),
        serializer_(operation_) {
    if (root && (root_ < 0 || root_ >= group_.size())) {
      arrays::ArgumentInfo{operation_, "root", false}.throw_invalid_argument(
          std::format("is {}, but this group's ranks are 0 to {}", root_, group_.size() - 1));
    }
  }

  [[nodiscard]] bool is_root() const { return root_ == group_.rank(); }
  void add_object(handle object) { outgoing_.push_back(serializer_.serialize(object)); }

  void add_object_per_rank(handle objects) {
    const arrays::ArgumentInfo argument{operation_, "objects", false};
    if (!nb::isinstance<nb::iterable>(objects)) {
      argument.throw_invalid_argument(
          std::format("must be iterable, but its type is {}", nb::inst_name(objects).c_str()));
    }
    const nb::tuple items(objects);
    if (std::cmp_not_equal(items.size(), group_.size())) {
      argument.throw_invalid_argument(
          std::format("has {} items, but the group has {} ranks", items.size(), group_.size()));
    }
    outgoing_.reserve(items.size());
    for (const handle item : items) add_object(item);
  }

  /// Returns the received objects.
  nb::list transfer_objects() {
    run(nullptr);
    nb::list objects;
    for (const IncomingPacket& packet : incoming_) objects.append(deserialize(packet));
    return objects;
  }

  nb::object reduce_objects(const ObjectReduction& reduction) {
    run(&reduction);
    if (is_reduced_) return incoming_.empty() ? nb::none() : deserialize(incoming_[0]);
    const auto rank = static_cast<std::size_t>(group_.rank());
    std::span<const IncomingPacket> operands = incoming_;
    if (is_scan()) operands = operands.first(name_ == Name::scan ? rank + 1 : rank);
    return reduction.combine(operands);
  }

 private:
  [[nodiscard]] bool is_scan() const { return name_ >= Name::scan; }

  void run(const ObjectReduction* reduction) {
    const GilRelease gil_release;
    const CallIdentity call{std::to_underlying(name_),
                            reduction != nullptr ? reduction->get_index() : std::uint16_t{0},
                            root_};
    Exchange& exchange =
        exchange_.emplace(group_, get_descriptor(name_).pattern, call, outgoing_, options_);
    exchange.transfer_envelopes();
    if (const int rank = exchange.find_mismatched_rank(); rank != 0) {
      fail_group({ErrorKind::mismatch,
                  std::format("the ranks made different calls:\n  {}\n  {}",
                              describe_call(0, exchange.get_call(0)),
                              describe_call(rank, exchange.get_call(rank))),
                  rank});
    }
    try {
      is_reduced_ = reduction != nullptr && try_reduce_arrays(*reduction);
      if (!is_reduced_) incoming_ = exchange.transfer_packets();
    } catch (const std::bad_alloc&) {
      // The other ranks would wait for this rank's part of the remaining collectives.
      fail_group({ErrorKind::system,
                  std::format("rank {} has no memory for the objects", group_.rank()),
                  group_.rank()});
    }
  }

  [[noreturn]] void fail_group(const Error& cause) {
    group_.abort(cause);
    throw Error(cause.kind(), std::format("{} failed: {}", operation_, cause.what()), cause.rank(),
                operation_);
  }

  // If all ranks pass large arrays of one shape and dtype, none needs the arrays of all the others.
  bool try_reduce_arrays(const ObjectReduction& reduction) {
    if (outgoing_[0].large_segments.size() != 1) return false;
    const ConstBytes head = exchange_->find_common_head();
    if (head.empty()) return false;
    IncomingPacket result;
    result.parse_head(head);
    const auto op = reduction.find_native_op(result.encoding);
    if (!op || (is_scan() && op == ReduceOp::average)) return false;

    const DataType type = result.encoding.type;
    const ConstBytes elements = outgoing_[0].large_segments[0];
    const ConstBuffer input(elements.data(), elements.size() / size_of(type), type);
    const bool has_output = name_ != Name::reduce || is_root();
    const Buffer output(has_output ? result.allocate_next_segment().data : nullptr, input.count,
                        type);
    if (name_ == Name::all_reduce) group_.all_reduce(input, output, *op, options_);
    if (name_ == Name::reduce) group_.reduce(input, output, root_, *op, options_);
    if (name_ == Name::scan) group_.scan(input, output, *op, options_);
    if (name_ == Name::exclusive_scan) group_.exclusive_scan(input, output, *op, options_);
    if (has_output && (name_ != Name::exclusive_scan || group_.rank() != 0))
      incoming_.push_back(std::move(result));
    return true;
  }

  Group& group_;
  Name name_;
  std::string_view operation_;
  int root_;
  CallOptions options_;
  Serializer serializer_;
  std::vector<OutgoingPacket> outgoing_;
  std::optional<Exchange> exchange_;
  std::vector<IncomingPacket> incoming_;
  bool is_reduced_ = false;
};

nb::object broadcast_object(PyGroup& self, handle object, int root, Seconds timeout) {
  ObjectCollective call(self, Name::broadcast, root, timeout);
  if (call.is_root()) call.add_object(object);
  const nb::list received = call.transfer_objects();
  return call.is_root() ? nb::borrow(object) : nb::object(received[0]);
}

nb::object scatter_object(PyGroup& self, handle objects, int root, Seconds timeout) {
  ObjectCollective call(self, Name::scatter, root, timeout);
  if (call.is_root()) call.add_object_per_rank(objects);
  return call.transfer_objects()[0];
}

nb::object all_to_all_object(PyGroup& self, handle objects, Seconds timeout) {
  ObjectCollective call(self, Name::all_to_all, std::nullopt, timeout);
  call.add_object_per_rank(objects);
  return call.transfer_objects();
}

nb::object all_gather_object(PyGroup& self, handle object, Seconds timeout) {
  ObjectCollective call(self, Name::all_gather, std::nullopt, timeout);
  call.add_object(object);
  return call.transfer_objects();
}

nb::object gather_object(PyGroup& self, handle object, int root, Seconds timeout) {
  ObjectCollective call(self, Name::gather, root, timeout);
  call.add_object(object);
  nb::object received = call.transfer_objects();
  return call.is_root() ? received : nb::none();
}

nb::object run_reduction(PyGroup& self, Name name, handle object, std::optional<int> root,
                         handle op, Seconds timeout) {
  ObjectCollective call(self, name, root, timeout);
  const ObjectReduction reduction(get_descriptor(name).name, op);
  call.add_object(object);
  return call.reduce_objects(reduction);
}

}  // namespace

void bind_collectives(nb::class_<PyGroup>& group) {
  const auto object = nb::arg("obj").none();
  const auto root = nb::arg("root") = 0;
  const auto op = nb::arg("op") = "sum";
  const auto bind = [&](Name name, auto function, const auto&... parameters) {
    group.def(get_descriptor(name).name, function, parameters..., nb::kw_only(),
              nb::arg("timeout") = nb::none());
  };
  bind(Name::broadcast, broadcast_object, nb::arg("obj") = nb::none(), root);
  bind(Name::scatter, scatter_object, nb::arg("objects") = nb::none(), root);
  bind(Name::all_to_all, all_to_all_object, nb::arg("objects").none());
  bind(Name::all_gather, all_gather_object, object);
  bind(Name::gather, gather_object, object, root);
  const auto reduce_object = [](PyGroup& self, handle operand, int root_rank, handle reduction,
                                Seconds timeout) {
    return run_reduction(self, Name::reduce, operand, root_rank, reduction, timeout);
  };
  bind(Name::reduce, reduce_object, object, root, op);
  for (const Name name : {Name::all_reduce, Name::scan, Name::exclusive_scan}) {
    const auto function = [name](PyGroup& self, handle operand, handle reduction, Seconds timeout) {
      return run_reduction(self, name, operand, std::nullopt, reduction, timeout);
    };
    bind(name, function, object, op);
  }
}

}  // namespace unisono::python::objects
