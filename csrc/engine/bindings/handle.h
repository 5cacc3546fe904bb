// What the files of the engine's bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../../bindings.h"
#include "../step.h"

namespace nb = nanobind;

namespace anybit {

// Operations stay opaque to Python, which only hands them back to a Program.
struct Handle {
    Operation operation;
};

template <class... Arguments>
auto handle_of(Operation (*make)(Arguments...)) {
    return [make](Arguments... arguments) { return Handle{make(std::move(arguments)...)}; };
}

void bind_attention(nb::module_& module);
void bind_recurrent(nb::module_& module);

}  // namespace anybit
