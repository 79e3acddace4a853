/* The process's worker threads, which take over TVM's parallel launches.
 *
 * TVM's own pool belongs to the calling thread, pins it, spins for 180 ms after a call, hangs after
 * fork and drops errors when it has one thread. Here a run hires workers at its first launch and
 * keeps them to its end; runs wait their turn when the cores are taken.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#include <tvm/runtime/c_backend_api.h>

enum {
  LINGER_NS = 2000000,   /* A worker stays awake this long after a run, for the next one. */
  SPINS_PER_YIELD = 512, /* Tens of microseconds: other processes still get the core. */
  STACK_BYTES = 8 << 20, /* As much as a main thread has; kernels keep tiles on the stack. */
  BARRIER_STRIDE = 16,   /* The layout that TVMBackendParallelBarrier expects. */
};
enum { IDLE, POSTED, RUNNING };

typedef struct Worker {
  /* One cache line, which is all that moves between two cores in a launch. */
  _Alignas(128) atomic_int state;
  atomic_int hired;
  int task_id;
  FTVMParallelLambda task;
  void* closure;
  TVMParallelGroupEnv env;
  TVMFFIObjectHandle error;
  struct Worker* teammate;
  /* Guarded by `lock`. */
  _Alignas(128) int asleep;
  pthread_cond_t wake;
  struct Worker* next;
} Worker;

typedef struct {
  int threads, cores, admitted;
  Worker* team;
  TVMParallelGroupEnv env;
} Run;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turn = PTHREAD_COND_INITIALIZER;
static Worker* workers;
static int busy_cores;
static unsigned tickets, serving;
static _Thread_local Run* current;
static _Thread_local int in_task;

void* heap_take(size_t bytes);
void heap_give(void* data);

static void spin(unsigned* count) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
  if (++*count % SPINS_PER_YIELD == 0) sched_yield();
}

static int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

/* Run the task posted to `worker`, on whichever thread comes first. */
static int try_task(Worker* worker) {
  int posted = POSTED;
  if (atomic_load_explicit(&worker->state, memory_order_relaxed) != POSTED ||
      !atomic_compare_exchange_strong(&worker->state, &posted, RUNNING))
    return 0;
  if (worker->task(worker->task_id, &worker->env, worker->closure)) TVMFFIErrorMoveFromRaised(&worker->error);
  atomic_store_explicit(&worker->state, IDLE, memory_order_release);
  return 1;
}

static void* work(void* argument) {
  Worker* self = argument;
  int64_t idle_since = 0;
  in_task = 1;
  for (unsigned spins = 0;;) {
    if (try_task(self)) {
      idle_since = spins = 0;
      continue;
    }
    spin(&spins);
    if (spins % SPINS_PER_YIELD || atomic_load(&self->hired)) continue;
    if (!idle_since) idle_since = now_ns();
    if (now_ns() - idle_since < LINGER_NS) continue;
    pthread_mutex_lock(&lock);
    self->asleep = !self->hired;
    while (self->asleep) pthread_cond_wait(&self->wake, &lock);
    pthread_mutex_unlock(&lock);
    idle_since = 0;
  }
  return NULL;
}

static Worker* new_worker(void) {
  Worker* worker = aligned_alloc(_Alignof(Worker), sizeof(Worker));
  if (!worker) return NULL;
  *worker = (Worker){.state = IDLE};
  pthread_cond_init(&worker->wake, NULL);
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t all, before; /* The process's signals must go to the application's threads. */
  sigfillset(&all);
  sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS), sigdelset(&all, SIGFPE), sigdelset(&all, SIGILL);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int failed = pthread_create(&thread, &attributes, work, worker);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  if (!failed) return worker;
  free(worker);
  return NULL;
}

/* Wait for cores, first come first served. The oldest free workers are the likeliest to be awake. */
static void admit(Run* run) {
  pthread_mutex_lock(&lock);
  unsigned ticket = tickets++;
  while (ticket != serving || (busy_cores && busy_cores + run->threads > run->cores))
    pthread_cond_wait(&turn, &lock);
  busy_cores += run->threads;
  if (++serving != tickets) pthread_cond_broadcast(&turn);
  for (Worker** place = &workers; run->env.num_task < run->threads; place = &(*place)->next) {
    if (!*place && !(*place = new_worker())) break;
    Worker* worker = *place;
    if (worker->hired) continue;
    worker->hired = 1;
    worker->task_id = run->env.num_task++;
    worker->teammate = run->team;
    run->team = worker;
    if (worker->asleep) worker->asleep = 0, pthread_cond_signal(&worker->wake);
  }
  run->admitted = 1;
  pthread_mutex_unlock(&lock);
}

static void dismiss(Run* run) {
  pthread_mutex_lock(&lock);
  for (Worker* worker = run->team; worker; worker = worker->teammate) worker->hired = 0;
  busy_cores -= run->threads;
  if (serving != tickets) pthread_cond_broadcast(&turn);
  pthread_mutex_unlock(&lock);
}

static int launch(FTVMParallelLambda task, void* closure, int num_task) {
  (void)num_task; /* Generated code always leaves the number to the pool. */
  Run* run = current;
  if (!run || in_task) {
    int barrier = 0;
    return task(0, &(TVMParallelGroupEnv){&barrier, 1}, closure);
  }
  if (!run->admitted) admit(run);
  for (Worker* worker = run->team; worker; worker = worker->teammate) {
    worker->task = task, worker->closure = closure, worker->env = run->env;
    atomic_store_explicit(&worker->state, POSTED, memory_order_release);
  }
  in_task = 1;
  int status = task(0, &run->env, closure);
  for (Worker* worker = run->team; worker; worker = worker->teammate) {
    try_task(worker); /* A worker that is still waking, or has lost its core, holds nothing up. */
    for (unsigned spins = 0; atomic_load_explicit(&worker->state, memory_order_acquire) != IDLE;) spin(&spins);
    if (!worker->error) continue;
    TVMFFIErrorSetRaised(worker->error);
    TVMFFIObjectDecRef(worker->error);
    worker->error = NULL, status = -1;
  }
  in_task = 0;
  return status;
}

/* A task's scratch stays with its thread, in that core's cache. A whole kernel's can be large, and
 * TVM would keep it for each calling thread for ever, so it comes from the heap. */
static void* take_workspace(int device_type, int device, uint64_t bytes, int code, int bits) {
  return in_task ? TVMBackendAllocWorkspace(device_type, device, bytes, code, bits) : heap_take(bytes);
}

static int give_workspace(int device_type, int device, void* data) {
  return in_task ? TVMBackendFreeWorkspace(device_type, device, data) : (heap_give(data), 0);
}

/* run(threads, cores, forget, function, *arguments): call `function`, then `forget`. */
int __tvm_ffi_run(void* self, TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  (void)self;
  int threads = (int)args[0].v_int64;
  int barrier[threads * BARRIER_STRIDE];
  for (int task = 0; task < threads; task++) barrier[task * BARRIER_STRIDE] = 0;
  Run run = {.threads = threads, .cores = (int)args[1].v_int64, .env = {barrier, 1}};
  Run* outer = current; /* A model called from inside a model shares its turn. */
  if (!outer) current = &run;
  int status = TVMFFIFunctionCall(args[3].v_obj, args + 4, count - 4, result);
  current = outer;
  if (run.admitted) dismiss(&run);
  return status ? status : TVMFFIFunctionCall(args[2].v_obj, NULL, 0, &(TVMFFIAny){0});
}

/* Point the hooks of a loaded kernel library here. Other TVM code in the process is not touched. */
int relaxkit_adopt(const char* path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD), **hook;
  if (!library) return -1;
  if ((hook = dlsym(library, "__TVMBackendParallelLaunch"))) *hook = (void*)launch;
  if ((hook = dlsym(library, "__TVMBackendAllocWorkspace"))) *hook = (void*)take_workspace;
  if ((hook = dlsym(library, "__TVMBackendFreeWorkspace"))) *hook = (void*)give_workspace;
  return dlclose(library);
}

/* Only the forking thread lives on in a child, which starts its own workers when it needs them. */
static void start_afresh(void) {
  pthread_mutex_init(&lock, NULL);
  pthread_cond_init(&turn, NULL);
  workers = NULL;
  busy_cores = tickets = serving = 0;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, start_afresh); }
