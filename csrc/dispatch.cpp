#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace anybit {

extern const Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_vnni_kernels,
    neon_dotprod_kernels, neon_i8mm_kernels;

namespace {

struct Features {
    bool avx2, avx_vnni, avx512_vnni, neon_dotprod, neon_i8mm;
};

[[maybe_unused]] constexpr bool has_all(uint64_t bits, uint64_t wanted) {
    return (bits & wanted) == wanted;
}

#if defined(__x86_64__)

struct Registers {
    uint32_t eax, ebx, ecx, edx;
};

Registers cpuid(int leaf, int subleaf) {
    Registers r;
    __cpuid_count(leaf, subleaf, r.eax, r.ebx, r.ecx, r.edx);
    return r;
}

// The register files that the operating system saves.
uint64_t saved_state() {
    uint32_t low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

Features detect() {
    constexpr uint32_t kFmaXsaveAvxF16c = 1u << 12 | 1u << 27 | 1u << 28 | 1u << 29;
    constexpr uint32_t kAvx512FDqBwVl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    constexpr uint64_t kYmmState = 0x06, kZmmState = 0xe6;
    Features f{};
    if (cpuid(0, 0).eax < 7 || !has_all(cpuid(1, 0).ecx, kFmaXsaveAvxF16c)) return f;
    const Registers extended = cpuid(7, 0);
    f.avx2 = has_all(saved_state(), kYmmState) && has_all(extended.ebx, 1u << 5);
    f.avx_vnni = f.avx2 && extended.eax >= 1 && has_all(cpuid(7, 1).eax, 1u << 4);
    f.avx512_vnni = f.avx2 && has_all(saved_state(), kZmmState) &&
                    has_all(extended.ebx, kAvx512FDqBwVl) && has_all(extended.ecx, 1u << 11);
    return f;
}

#elif defined(__aarch64__) && defined(__APPLE__)

bool has_feature(const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}

Features detect() {
    Features f{};
    f.neon_dotprod = has_feature("hw.optional.arm.FEAT_DotProd");
    f.neon_i8mm = f.neon_dotprod && has_feature("hw.optional.arm.FEAT_I8MM");
    return f;
}

#elif defined(__aarch64__) && defined(__linux__)

Features detect() {
    constexpr uint64_t kAsimdDp = 1u << 20, kI8mm = 1u << 13;
    Features f{};
    f.neon_dotprod = has_all(getauxval(AT_HWCAP), kAsimdDp);
    f.neon_i8mm = f.neon_dotprod && has_all(getauxval(AT_HWCAP2), kI8mm);
    return f;
}

#else

Features detect() { return {}; }

#endif

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
    [[maybe_unused]] static const Features cpu = detect();
    static const std::vector<InstructionSet> sets = {
        {"portable", &portable_kernels, true},
#ifdef ANYBIT_HAS_avx2
        {"avx2", &avx2_kernels, cpu.avx2},
#endif
#ifdef ANYBIT_HAS_avx_vnni
        {"avx_vnni", &avx_vnni_kernels, cpu.avx_vnni},
#endif
#ifdef ANYBIT_HAS_avx512_vnni
        {"avx512_vnni", &avx512_vnni_kernels, cpu.avx512_vnni},
#endif
#ifdef ANYBIT_HAS_neon_dotprod
        {"neon_dotprod", &neon_dotprod_kernels, cpu.neon_dotprod},
#endif
#ifdef ANYBIT_HAS_neon_i8mm
        {"neon_i8mm", &neon_i8mm_kernels, cpu.neon_i8mm},
#endif
    };
    return sets;
}

}  // namespace anybit
