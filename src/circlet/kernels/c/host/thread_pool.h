#ifndef CIRCLET_THREAD_POOL_H
#define CIRCLET_THREAD_POOL_H

#include <stdint.h>

/* `thread` is below the count given to pool_run, and no two running tasks share it. */
typedef void (*pool_task)(void *context, int32_t task, int32_t thread);

/* Runs tasks [0, count) on up to `threads` threads, the caller's among them, and waits for all.
 * While another caller has the pool, they run on the calling thread alone. */
void pool_run(pool_task task, void *context, int32_t count, int32_t threads);

/* For a task that waits for an earlier one of the same run, which raises the counter. */
void pool_wait_until(const int32_t *counter, int32_t value);

double seconds_now(void);

#endif
