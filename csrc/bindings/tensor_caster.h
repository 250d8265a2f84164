// Lets a bound function take a torch tensor, or None, as a View or a Flat.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <span>

#include "view.h"

namespace vitfast {

View view_of(pybind11::handle tensor);
Flat flat_of(pybind11::handle tensor);

// Nothing, unless it is an ordinary contiguous tensor of floats, of this shape and on the device of `other`.
std::optional<Flat> plain_floats(pybind11::handle tensor, std::span<const int64_t> shape,
                                 pybind11::handle other);

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

}  // namespace vitfast

template <>
struct pybind11::detail::type_caster<vitfast::View> {
  PYBIND11_TYPE_CASTER(vitfast::View, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    value = tensor.is_none() ? vitfast::View{} : vitfast::view_of(tensor);
    return true;
  }
};

template <>
struct pybind11::detail::type_caster<vitfast::Flat> {
  PYBIND11_TYPE_CASTER(vitfast::Flat, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    value = tensor.is_none() ? vitfast::Flat{} : vitfast::flat_of(tensor);
    return true;
  }
};
