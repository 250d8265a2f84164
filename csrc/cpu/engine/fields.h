// Reads a struct from a flat list of its fields. A vector starts with its length, a variant with its index.
#pragma once

#include <type_traits>
#include <variant>
#include <vector>

#include "cpu/product/linear.h"

namespace vitfast::engine {

// Converts to any type, by taking its fields from a `List`, which has `number()`, `view()` and `flat()`.
template <class List>
struct Fields {
  List& list;

  template <class T>
  operator T() const {
    return read(std::type_identity<T>{});
  }

 private:
  View read(std::type_identity<View>) const { return list.view(); }
  Flat read(std::type_identity<Flat>) const { return list.flat(); }
  Source read(std::type_identity<Source>) const { return list.view(); }

  template <class T>
  std::vector<T> read(std::type_identity<std::vector<T>>) const {
    std::vector<T> items;
    for (int64_t left = *this; left > 0; --left) items.push_back(operator T());
    return items;
  }

  template <class... Ts>
  std::variant<Ts...> read(std::type_identity<std::variant<Ts...>>) const {
    std::variant<Ts...> chosen;
    int64_t index = *this;
    ((index-- == 0 ? void(chosen = operator Ts()) : void()), ...);
    return chosen;
  }

  template <class T>
  T read(std::type_identity<T> type, auto... earlier) const {
    if constexpr (std::is_floating_point_v<T>) {
      return list.number();
    } else if constexpr (std::is_scalar_v<T>) {
      return static_cast<T>(static_cast<int64_t>(list.number()));
    } else if constexpr (requires { T{earlier..., *this}; }) {
      return read(type, earlier..., *this);
    } else {
      return T{earlier...};
    }
  }
};

}  // namespace vitfast::engine
