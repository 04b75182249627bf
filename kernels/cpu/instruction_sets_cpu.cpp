#include <atomic>
#include <vector>

#include "cpu/instruction_sets.h"

namespace corex {

extern const VectorKernels avx2_kernels, avx512_kernels, avx512_bf16_kernels;

namespace {

struct InstructionSet {
  const char* name;
  const VectorKernels* kernels;
};

// kernel_build/ninja_file.py compiles each with the same features.
std::vector<InstructionSet> find_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every CPU with these two has F16C, which not every compiler can ask for.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef COREX_WITH_AVX512_BF16
  if (has_avx512 && __builtin_cpu_supports("avx512bf16"))
    sets.push_back({"avx512_bf16", &avx512_bf16_kernels});
#endif
  if (has_avx512) sets.push_back({"avx512", &avx512_kernels});
  // On Intel's cores the bf16 instruction is slower than widening.
  if (sets.size() == 2 && __builtin_cpu_is("intel")) std::swap(sets[0], sets[1]);
  if (has_avx2) sets.push_back({"avx2", &avx2_kernels});
#endif
  sets.push_back({"portable", nullptr});
  return sets;
}

const std::vector<InstructionSet> sets = find_sets();
std::atomic<const VectorKernels*> chosen{sets[0].kernels};

}  // namespace

const std::string& instruction_sets() {
  static const std::string names = [] {
    std::string text;
    for (const InstructionSet& set : sets)
      text += (text.empty() ? "" : " ") + std::string(set.name);
    return text;
  }();
  return names;
}

bool use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : sets) {
    if (name != set.name) continue;
    chosen = set.kernels;
    return true;
  }
  return false;
}

const VectorKernels* vector_kernels() { return chosen; }

}  // namespace corex
