// Runs work on the OpenMP pool that torch has loaded. A second pool would compete with its spinning workers.
#pragma once
#include <fenv.h>

#include "common/base.h"

// Weak, so that a module links no OpenMP runtime. GNU's, Intel's and LLVM's all export this entry.
extern "C" __attribute__((weak, visibility("default"))) void GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);

constexpr int VALUES_PER_TASK = 32768;  // some ten microseconds, enough to be worth waking a thread

template <class T>
INLINE void atomicAdd(T* cell, int value) { __atomic_fetch_add(cell, value, __ATOMIC_RELAXED); }  // as on a GPU

// Calls work(worker, task) for each task below `tasks`; `worker` is below `workers` and names the calling thread.
template <class Work>
void parallel_for(int workers, i64 tasks, const Work& work) {
  struct Job {
    const Work& work;
    i64 tasks, next_task;
    int next_worker;
  } job = {work, tasks, 0, 0};
  void (*serve)(void*) = [](void* shared) {
    Job& job = *static_cast<Job*>(shared);
    const int worker = __atomic_fetch_add(&job.next_worker, 1, __ATOMIC_RELAXED);
    // Each thread has its own flush-to-zero setting, and a result must not depend on the thread that made it.
    fenv_t own;
    fegetenv(&own);
    fesetenv(FE_DFL_ENV);
    for (i64 task; (task = __atomic_fetch_add(&job.next_task, 1, __ATOMIC_RELAXED)) < job.tasks;)
      job.work(worker, task);
    fesetenv(&own);
  };
  if (workers > 1 && GOMP_parallel) GOMP_parallel(serve, &job, workers, 0);
  else serve(&job);
}
