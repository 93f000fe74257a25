// Hides what is newer than AVX2 from this process's libraries, and tells whether they use AVX-512.
#include <algorithm>
#include <cstdint>

#if defined(__x86_64__)
#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <csignal>

namespace {

constexpr uint32_t kMark = 0x5EED5EED;

template <int... kBits>
constexpr uint32_t kAllBut = ~((1U << kBits) | ...);

bool allow_cpuid(bool allows) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allows) == 0; }

void answer_cpuid(int, siginfo_t* fault, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is the address of the instruction.
  const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  if (fault->si_code != SI_KERNEL || code[0] != 0x0F || code[1] != 0xA2) {
    std::signal(SIGSEGV, SIG_DFL);  // A real fault, which now happens again.
    return;
  }
  const auto leaf = static_cast<uint32_t>(registers[REG_RAX]);
  const auto subleaf = static_cast<uint32_t>(registers[REG_RCX]);
  uint32_t a = 0, b = 0, c = 0, d = 0;
  allow_cpuid(true);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(false);
  if (leaf == 7 && subleaf == 0) {  // The parts of AVX-512, GFNI and AMX.
    b &= kAllBut<16, 17, 21, 26, 27, 28, 30, 31>;
    c &= kAllBut<1, 6, 8, 11, 12, 14>;
    d &= kAllBut<2, 3, 8, 22, 23, 24, 25>;
  } else if (leaf == 7 && subleaf == 1) {  // AVX-VNNI, BF16, AVX10 and all that came with them.
    a = d = 0;
  }
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

}  // namespace

// Has Linux trap CPUID in this thread and those that it starts, if the processor can do that.
extern "C" void hide_newer_instructions() {
  struct sigaction action = {};
  action.sa_sigaction = answer_cpuid;
  action.sa_flags = SA_SIGINFO;
  if (allow_cpuid(false)) sigaction(SIGSEGV, &action, nullptr);
}

// Only AVX-512 code can reach these registers, and no function restores them.
#define FOR_EACH_REGISTER ".irp i,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"

extern "C" void mark_registers() {
  if (!__builtin_cpu_supports("avx512f")) return;
  asm volatile(FOR_EACH_REGISTER "vpbroadcastd %0, %%zmm\\i\n.endr" : : "r"(kMark));
}

extern "C" bool marks_are_whole() {
  if (!__builtin_cpu_supports("avx512f")) return true;
  uint32_t words[16 * 16] = {};
  asm volatile(FOR_EACH_REGISTER "vmovdqu32 %%zmm\\i, 64*(\\i-16)(%0)\n.endr"
               :
               : "r"(words)
               : "memory");
  return std::ranges::all_of(words, [](uint32_t word) { return word == kMark; });
}
#endif
