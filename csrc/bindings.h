// What the files of Python bindings share.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace anybit {

using Address = uintptr_t;

template <class T>
T* at(Address address) {
    return reinterpret_cast<T*>(address);
}

void bind_engine(nanobind::module_& module);

}  // namespace anybit
