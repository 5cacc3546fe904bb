// Compile-time loops, and the hints that keep a register tile in registers.
//
// Everything under kernels/ has internal linkage and uses no inline function of the standard
// library, so that the linker cannot hand one instruction set's code to another.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define ANYBIT_INLINE inline __attribute__((always_inline))
#define ANYBIT_LAMBDA __attribute__((always_inline))
#define ANYBIT_NOINLINE __attribute__((noinline))

namespace anybit {
namespace {

template <int N>
struct Constant {
    constexpr operator int() const { return N; }
};

template <class Body, int... Indices>
ANYBIT_INLINE void unroll_over([[maybe_unused]] Body&& body,
                               std::integer_sequence<int, Indices...>) {
    (body(Constant<Indices>{}), ...);
}

// Calls body(0) to body(N - 1), with indices that are usable as template arguments.
template <int N, class Body>
ANYBIT_INLINE void unroll(Body&& body) {
    unroll_over(body, std::make_integer_sequence<int, N>{});
}

// Calls body(value), as a compile-time constant. `value` is one of Options.
template <int... Options, class Body>
ANYBIT_INLINE void specialize(int value, Body&& body) {
    ((value == Options ? body(Constant<Options>{}) : void()), ...);
}

template <class T>
ANYBIT_INLINE T smaller(T a, T b) {
    return b < a ? b : a;
}

template <class T>
ANYBIT_INLINE T larger(T a, T b) {
    return a < b ? b : a;
}

ANYBIT_INLINE int32_t four_bytes(const void* p) {
    int32_t word;
    std::memcpy(&word, p, sizeof word);
    return word;
}

// Into L2, which can wait for more lines at once than L1. Takes an integer, because the address may
// lie past the end of the matrix.
ANYBIT_INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

ANYBIT_INLINE void prefetch_to_write(const float* address) { __builtin_prefetch(address, 1); }

// Fixes the order of a chain of sums. Left alone, compilers regroup it and spill the products.
template <class V>
ANYBIT_INLINE V pinned(V value) {
#if defined(__x86_64__) && !defined(ANYBIT_SIMDE)
    __asm__ volatile("" : "+v"(value));
#endif
    return value;
}

// Keeps a loop to this one pointer, where compilers would count one for each offset from it.
ANYBIT_INLINE const uint8_t* opaque(const uint8_t* pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

// Stops the compiler from carrying values that live in memory through a loop in registers.
ANYBIT_INLINE void leave_in_memory() { __asm__ volatile("" ::: "memory"); }

}  // namespace
}  // namespace anybit
