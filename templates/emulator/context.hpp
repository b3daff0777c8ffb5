// Switching between stacks.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace ckpy::emulator {

#if defined(__x86_64__)

// By hand, since swapcontext makes a system call each time.
struct Context {
  void* stack_pointer;

  void start(char* stack, size_t bytes, void (*entry)()) {
    // Six saved registers, then `entry` as the return address, on a stack aligned as for a call.
    void** top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointer = top - 8;
  }
};

extern "C" void emulator_switch(Context* from, Context* to);
asm(R"(
  .pushsection .text
  .type emulator_switch, @function
emulator_switch:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq (%rsi), %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .popsection
)");

#else

struct Context {
  ucontext_t state;

  void start(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&state);
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = bytes;
    makecontext(&state, entry, 0);
  }
};

inline void emulator_switch(Context* from, Context* to) { swapcontext(&from->state, &to->state); }

#endif

}  // namespace ckpy::emulator
