// Runs a grid: block after block, with one fiber for each thread. A fiber runs until it must wait.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>

#include "emulator.h"

namespace emulator {
namespace {

enum class State { kReady, kAtBarrier, kAtWarpBarrier, kDone };

struct Fiber {
  jmp_buf resume;  // swapcontext would make a system call at every switch.
  bool started;
  State state;
  int vote;
  uint64_t offered;
  bool is_offering;
};

Fiber fibers[kMostThreads];
char stacks[kMostThreads][128 << 10];
jmp_buf scheduler;
const Launch* launch;
uint3 block_index;
int current, thread_count, votes;
char message[200];

void wait_as(State state) {
  fibers[current].state = state;
  if (!_setjmp(fibers[current].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    launch->kernel(launch->arguments);
    wait_as(State::kDone);
  }
}

void switch_to(int thread) {
  current = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].resume, 1);
  fibers[thread].started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = sizeof stacks[thread];
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

int wake(int first, int end, State waiting) {
  int woken = 0;
  for (int thread = first; thread < end; thread++) {
    if (fibers[thread].state == waiting) fibers[thread].state = State::kReady, woken++;
  }
  return woken;
}

// Until each of its threads is done or waits for the whole block.
void run_warp(int first) {
  int end = std::min(first + kWarp, thread_count);
  do {
    for (int thread = first; thread < end && !*message; thread++) {
      if (fibers[thread].state == State::kReady) switch_to(thread);
    }
    count_warp_traffic();
  } while (!*message && wake(first, end, State::kAtWarpBarrier));
}

void run_block() {
  begin_block();
  for (int thread = 0; thread < thread_count; thread++) fibers[thread].state = State::kReady;
  while (!*message) {
    for (int first = 0; first < thread_count && !*message; first += kWarp) run_warp(first);
    int waiting = wake(0, thread_count, State::kAtBarrier);
    if (*message || !waiting) return;
    if (waiting != thread_count) snprintf(message, sizeof message, "a barrier that some threads never reach");
    votes = std::any_of(fibers, fibers + thread_count, [](Fiber& fiber) { return fiber.vote; });
    pass_barrier();
  }
}

uint3 unravel(uint64_t rank, uint3 size) {
  return {unsigned(rank % size.x), unsigned(rank / size.x % size.y), unsigned(rank / size.x / size.y)};
}

}  // namespace

const char* run(const Launch& next) {
  launch = &next;
  thread_count = next.block.x * next.block.y * next.block.z;
  *message = 0;
  begin_launch(next.dynamic_shared_bytes);
  for (uint64_t rank = 0; rank < uint64_t{next.grid.x} * next.grid.y * next.grid.z && !*message; rank++) {
    block_index = unravel(rank, next.grid);
    run_block();
  }
  if (!*message) return nullptr;
  for (Fiber& fiber : fibers) fiber = {};  // They stopped in the middle of the kernel.
  return message;
}

void fault(const char* what) {
  snprintf(message, sizeof message, "%s in block (%u, %u, %u), thread %d", what, block_index.x, block_index.y,
           block_index.z, current);
  _longjmp(scheduler, 1);
}

Place place() { return {unravel(current, launch->block), block_index, launch->block, launch->grid, current}; }
int running_thread() { return current; }
bool is_on_a_stack(const void* address) { return uintptr_t(address) - uintptr_t(stacks) < sizeof stacks; }
void warp_barrier() { wait_as(State::kAtWarpBarrier); }

int barrier(int vote) {
  fibers[current].vote = vote;
  wait_as(State::kAtBarrier);
  return votes;
}

uint64_t shuffle(uint64_t value, int lane) {
  Fiber &self = fibers[current], &source = fibers[current / kWarp * kWarp + lane];
  self.offered = value, self.is_offering = true;
  warp_barrier();
  value = source.is_offering ? source.offered : ~uint64_t{0};  // Undefined on a GPU; a NaN here.
  warp_barrier();
  self.is_offering = false;
  return value;
}

}  // namespace emulator
