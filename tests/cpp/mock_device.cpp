// Two PrivateUse1 devices for the Python tests, which behave like CUDA's. Their memory is the
// host's, but each stream is a thread that runs copies and additions after seeded delays, and freed
// memory is overwritten in stream order. So a missing synchronization produces a wrong value.
#define AT_PER_OPERATOR_HEADERS  // Omits the declarations of unused operators.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/add.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/Backtrace.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <unordered_map>

namespace {

using Completion = std::shared_future<void>;
using namespace std::chrono_literals;

constexpr auto device_type = c10::DeviceType::PrivateUse1;
constexpr int device_count = 2;
constexpr int pool_size = 8;  // For each of two priorities. Stream 0 is the default.

class StreamThread {
 public:
  StreamThread() {
    enqueue([] {});
    std::thread(&StreamThread::run_tasks, this).detach();
  }

  Completion enqueue(std::function<void()> action) {
    const std::lock_guard lock(mutex_);
    has_task_.notify_one();
    return last_task_ = tasks_.emplace_back(std::move(action)).get_future().share();
  }

  Completion get_last_task() {
    const std::lock_guard lock(mutex_);
    return last_task_;
  }

 private:
  void run_tasks() {
    const c10::InferenceMode inference_mode;
    while (true) {
      std::unique_lock lock(mutex_);
      has_task_.wait(lock, [&] { return !tasks_.empty(); });
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::deque<std::packaged_task<void()>> tasks_;
  Completion last_task_;
};

struct State {
  std::mutex mutex;  // Guards the next five.
  std::map<std::pair<int, c10::StreamId>, StreamThread> streams;
  std::map<const char*, std::size_t> pinned_sizes;  // By address.
  std::unordered_map<c10::Stream, std::vector<std::function<void()>>> reuse_actions;
  std::mt19937 random;
  std::array<std::string, device_count> first_uses;  // Empty if the device is unused.
  std::atomic<int> stream_count{0};
  std::atomic<bool> is_stalled{false};
  std::atomic<bool> has_stream_pool{true};
  std::atomic<int> foreign_thread_use_count{0};
  std::thread::id main_thread = std::this_thread::get_id();
};

State& state = *new State;  // Its threads outlive static destruction.
thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, device_count> current_streams{};

c10::Stream make_stream(c10::Device device, c10::StreamId id) {
  const auto index = device.has_index() ? device.index() : current_device;
  return c10::Stream(c10::Stream::UNSAFE, {device_type, index}, id);
}

c10::Stream get_current_stream(c10::Device device) {
  return make_stream(device, current_streams.at(make_stream(device, 0).device_index()));
}

void record_use(c10::DeviceIndex index, const char* operation) {
  const std::lock_guard lock(state.mutex);
  std::string& description = state.first_uses.at(index);
  if (!description.empty()) return;
  const bool is_main = std::this_thread::get_id() == state.main_thread;
  description = c10::str(operation, is_main ? " on the main thread\n" : " on another thread\n",
                         c10::get_backtrace());
}

Completion enqueue(c10::Stream stream, std::function<void()> action) {
  record_use(stream.device_index(), "enqueue");
  const std::lock_guard lock(state.mutex);
  return state.streams[{stream.device_index(), stream.id()}].enqueue(std::move(action));
}

// It does not make an idle stream busy.
Completion get_completion(c10::Stream stream) {
  record_use(stream.device_index(), "get_completion");
  const std::lock_guard lock(state.mutex);
  return state.streams[{stream.device_index(), stream.id()}].get_last_task();
}

bool is_ready(const Completion& completion) {
  return completion.wait_for(0s) == std::future_status::ready;
}

Completion enqueue_kernel(c10::Device device, std::function<void()> kernel) {
  if (std::this_thread::get_id() != state.main_thread) ++state.foreign_thread_use_count;
  std::unique_lock lock(state.mutex);
  const std::chrono::microseconds delay(state.random() % 8 == 0 ? state.random() % 4000 : 0);
  lock.unlock();
  return enqueue(get_current_stream(device), [delay, run = std::move(kernel)] {
    std::this_thread::sleep_for(delay);
    run();
  });
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return device_type; }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::Device getDevice() const override { return {device_type, current_device}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Stream getStream(c10::Device device) const override { return get_current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return make_stream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return make_stream(stream.device(),
                       std::exchange(current_streams.at(stream.device_index()), stream.id()));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    TORCH_CHECK(state.has_stream_pool, "this device has one stream");
    return make_stream(device,
                       1 + (high_priority ? pool_size : 0) + state.stream_count++ % pool_size);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  bool queryStream(const c10::Stream& stream) const override {
    return is_ready(get_completion(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    get_completion(stream).wait();
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    for (c10::StreamId id = 0; id <= (state.has_stream_pool ? 2 * pool_size : 0); ++id)
      synchronizeStream(make_stream({device_type, index}, id));
  }

  // Like torch's CUDA events, these also create a context on the thread's current device.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    record_use(current_device, "record");
    if (*event == nullptr) *event = new Completion;
    *static_cast<Completion*>(*event) = get_completion(stream);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    record_use(current_device, "block");
    enqueue(stream, [completion = *static_cast<Completion*>(event)] { completion.wait(); });
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (event != nullptr) record_use(current_device, "destroyEvent");
    delete static_cast<Completion*>(event);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || is_ready(*static_cast<Completion*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) static_cast<Completion*>(event)->wait();
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override;
};

// As with a caching allocator, the next allocation on a block's stream may reuse it once it is
// freed, after the work on the streams that it was recorded on.
struct Block {
  static void release(void* context) {
    const std::shared_ptr<Block> block(static_cast<Block*>(context));
    std::vector<Completion> uses;
    for (const c10::Stream stream : block->recorded_streams) uses.push_back(get_completion(stream));
    const std::lock_guard lock(state.mutex);
    state.reuse_actions[block->stream].emplace_back([block, uses] {
      for (const Completion& use : uses) use.wait();
      std::ranges::fill(block->memory, 0x7f);
    });
  }

  std::vector<char> memory;
  c10::Stream stream;
  std::vector<c10::Stream> recorded_streams = {};
};

void Guard::recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const {
  const std::lock_guard lock(state.mutex);
  if (auto* block = data.cast_context<Block>(Block::release))
    block->recorded_streams.push_back(stream);
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    const c10::Device device(device_type, current_device);
    const c10::Stream stream = get_current_stream(device);
    std::unique_lock lock(state.mutex);
    auto reuse_actions = std::exchange(state.reuse_actions[stream], {});
    lock.unlock();
    for (auto& action : reuse_actions) enqueue(stream, std::move(action));
    auto* block = new Block{std::vector<char>(size + 1, 0x7f), stream};
    return {block->memory.data(), block, Block::release, device};
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
} allocator;

void set_pinned_size(std::int64_t address, std::int64_t size) {
  const std::lock_guard lock(state.mutex);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  state.pinned_sizes[reinterpret_cast<const char*>(address)] = static_cast<std::size_t>(size);
}

// It never frees a block, so a pending copy may outlive its tensor.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    void* data = std::malloc(size + 1);
    set_pinned_size(reinterpret_cast<std::int64_t>(data), static_cast<std::int64_t>(size));
    return {data, c10::DeviceType::CPU};
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
} pinned_allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    const std::lock_guard lock(state.mutex);
    const auto* address = static_cast<const char*>(data);
    const auto next = state.pinned_sizes.upper_bound(address);
    return next != state.pinned_sizes.begin() &&
           address < std::prev(next)->first + std::prev(next)->second;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t size) const override {
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr data = allocator.allocate(size);
    if (const std::size_t kept_bytes = std::min(size, storage.nbytes())) {
      enqueue(get_current_stream(storage.device()),
              [to = data.get(), from = storage.data(), kept_bytes] {
                std::memcpy(to, from, kept_bytes);
              });
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

// It does not own the memory.
at::Tensor make_host_view(const at::Tensor& tensor) {
  at::Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                                  at::TensorOptions(tensor.scalar_type()));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// A copy from or to pageable memory is synchronous.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  const Completion completion =
      enqueue_kernel(to.is_cpu() ? from.device() : to.device(),
                     [source = make_host_view(from), destination = make_host_view(to)] {
                       destination.copy_(source);
                     });
  const at::Tensor& host = to.is_cpu() ? to : from;
  if (host.is_cpu() && !(non_blocking && Hooks().isPinnedPtr(host.data_ptr()))) completion.get();
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, to.sizes() == from.sizes() ? to : to.resize_(from.sizes()), false);
}

const c10::DispatchKeySet dispatch_keys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, dispatch_keys, type.value_or(at::kFloat),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, dispatch_keys,
                                           type.value_or(at::kFloat));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): that is the signature of resize_.
const at::Tensor& resize_tensor(const at::Tensor& tensor, at::IntArrayRef size,
                                std::optional<at::MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const std::size_t bytes = tensor.nbytes() + tensor.storage_offset() * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) Hooks().resizePrivateUse1Bytes(tensor.storage(), bytes);
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor& add(const at::Tensor& left, const at::Tensor& right, const at::Scalar& factor,
                at::Tensor& sum) {
  resize_tensor(sum, at::infer_size(left.sizes(), right.sizes()), std::nullopt);
  const auto get_operand = [](const at::Tensor& tensor) {
    TORCH_CHECK(!tensor.is_cpu() || tensor.dim() == 0, "an operand is not on the device");
    return tensor.is_cpu() ? tensor.clone() : make_host_view(tensor);
  };
  enqueue_kernel(sum.device(), [first = get_operand(left), second = get_operand(right), factor,
                                output = make_host_view(sum)]() mutable {
    at::add_out(output, first, second, factor);
  });
  return sum;
}

void run_on_cpu(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  at::native::cpu_fallback(handle, stack);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_tensor);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("add.out", add);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("record_stream", [](at::Tensor& tensor, c10::Stream stream) {
    Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
  });
}

// copy_from() resolves lazy views itself. torch's fallbacks would call it recursively.
TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY(mock, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("set_seed", [](std::int64_t seed) { state.random.seed(seed); });
  library.def("remove_stream_pool", [] { state.has_stream_pool = false; });
  library.def("set_pinned_size", set_pinned_size);
  library.def("describe_first_use", [](std::int64_t index) {
    const std::lock_guard lock(state.mutex);
    return state.first_uses.at(index);
  });
  // Device memory that aliases a CPU tensor.
  library.def("map_to_device", [](const at::Tensor& host) {
    const c10::Device device(device_type, current_device);
    return at::from_blob(
        host.data_ptr(), host.sizes(), [host](void*) {}, host.options().device(device), device);
  });
  // The copies and additions that threads other than the one that loaded this have enqueued.
  library.def("get_foreign_thread_use_count",
              []() -> std::int64_t { return state.foreign_thread_use_count; });
  // Blocks the current stream until resume() is called.
  library.def("stall", [] {
    state.is_stalled = true;
    enqueue(get_current_stream(device_type), [] {
      while (state.is_stalled) std::this_thread::sleep_for(1ms);
    });
  });
  library.def("resume", [] { state.is_stalled = false; });
}
