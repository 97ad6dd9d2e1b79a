#pragma once

#include <utility>
#include <vector>

namespace unisono {

/// Appends `pointer` and removes expired elements, in amortized constant time.
template <class WeakPointer, class Pointer>
void append_weak_pointer(std::vector<WeakPointer>& list, Pointer&& pointer) {
  if (list.size() == list.capacity()) {
    std::erase_if(list, [](const WeakPointer& element) { return element.expired(); });
    list.reserve(2 * list.size());  // The next scan comes after at least size() more calls.
  }
  list.emplace_back(std::forward<Pointer>(pointer));
}

}  // namespace unisono
