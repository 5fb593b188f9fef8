/* One lazily started pool per process. Threads spin briefly for work, then sleep.
 *
 * Each thread has a queue of tasks, so that the same data tends to stay with the same core, and
 * takes from the others' once its own is empty. The caller waits for tasks, never for threads: a
 * worker that is asleep or descheduled holds nothing up. */
#define _POSIX_C_SOURCE 200809L
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "float_mode.h"
#include "host.h"

#define SPIN_SECONDS 200e-6
#define CACHE_LINE 64

/* A queue is one word, so a claim can never mix up two jobs: next task, end, and the job's threads.
 */
#define FIELD_BITS 24
#define FIELD(word, index) ((int32_t)((word) >> (index) * FIELD_BITS & ((1 << FIELD_BITS) - 1)))

/* A counter that threads can wait on. */
typedef struct {
    _Alignas(CACHE_LINE) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} event;

static struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t word;
} queues[CIRCLET_MAX_THREADS];

/* Written before the queues are filled, and read only by a thread that holds a task. */
static struct {
    _Alignas(CACHE_LINE) pool_task task;
    void *context;
} job;

static event jobs_posted, tasks_left;
static atomic_bool is_taken;
static int32_t thread_count;
static pthread_once_t once = PTHREAD_ONCE_INIT;

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
    __asm__ volatile("yield");
#endif
}

static unsigned wait_for_change(event *e, unsigned seen) {
    double deadline = 0;
    for (unsigned spins = 1; atomic_load(&e->value) == seen; spins++) {
        relax();
        if (spins % 128) continue;
        if (deadline == 0) deadline = seconds_now() + SPIN_SECONDS;
        if (seconds_now() < deadline) continue;
        pthread_mutex_lock(&e->lock);
        atomic_fetch_add(&e->sleepers, 1);
        while (atomic_load(&e->value) == seen) pthread_cond_wait(&e->changed, &e->lock);
        atomic_fetch_sub(&e->sleepers, 1);
        pthread_mutex_unlock(&e->lock);
    }
    return atomic_load(&e->value);
}

void pool_wait_until(const int32_t *counter, int32_t value) {
    for (unsigned spins = 1; __atomic_load_n(counter, __ATOMIC_ACQUIRE) < value; spins++) {
        relax();
        if (spins % 1024 == 0) sched_yield(); /* the other may be waiting for this very core */
    }
}

static void wake_sleepers(event *e) {
    if (atomic_load(&e->sleepers) == 0) return;
    pthread_mutex_lock(&e->lock);
    pthread_cond_broadcast(&e->changed);
    pthread_mutex_unlock(&e->lock);
}

/* Returns how many tasks of the queue this thread ran. */
static unsigned drain(int32_t queue, int32_t thread) {
    unsigned done = 0;
    uint64_t word = atomic_load(&queues[queue].word);
    while (FIELD(word, 0) < FIELD(word, 1) && thread < FIELD(word, 2)) {
        if (!atomic_compare_exchange_weak(&queues[queue].word, &word, word + 1)) continue;
        job.task(job.context, FIELD(word, 0), thread);
        done++;
        word = atomic_load(&queues[queue].word);
    }
    return done;
}

static void work(int32_t thread) {
    int32_t threads = FIELD(atomic_load(&queues[thread].word), 2);
    for (int32_t i = 0; i < threads; i++) {
        unsigned done = drain((thread + i) % threads, thread);
        if (done && atomic_fetch_sub(&tasks_left.value, done) == done) {
            wake_sleepers(&tasks_left);
            return;
        }
    }
}

static void *worker_main(void *thread) {
    set_float_mode(KERNEL_FLOAT_MODE);
    for (unsigned seen = atomic_load(&jobs_posted.value);;) {
        work((int32_t)(intptr_t)thread);
        seen = wait_for_change(&jobs_posted, seen);
    }
    return NULL;
}

static void reset_event(event *e) {
    atomic_store(&e->value, 0);
    atomic_store(&e->sleepers, 0);
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->changed, NULL);
}

/* Also runs in a forked child, where the workers are gone and their locks may be held. */
static void reset_pool(void) {
    reset_event(&jobs_posted);
    reset_event(&tasks_left);
    for (int i = 0; i < CIRCLET_MAX_THREADS; i++) atomic_store(&queues[i].word, 0);
    thread_count = 1;
    atomic_store(&is_taken, false);
}

static void set_up_pool(void) {
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);
}

/* If the system refuses a thread, the others do its share. Signals stay with the program's own. */
static void start_workers(int32_t threads) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; thread_count < threads; thread_count++) {
        pthread_t worker;
        if (pthread_create(&worker, NULL, worker_main, (void *)(intptr_t)thread_count) != 0) break;
        pthread_detach(worker);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool take_pool(void) {
    pthread_once(&once, set_up_pool);
    return !atomic_exchange(&is_taken, true);
}

void pool_run(pool_task task, void *context, int32_t count, int32_t threads) {
    if (threads > count) threads = count;
    if (threads <= 1 || !take_pool()) {
        for (int32_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    if (thread_count < threads) start_workers(threads);
    job.task = task;
    job.context = context;
    atomic_store_explicit(&tasks_left.value, (unsigned)count, memory_order_relaxed);
    for (int32_t i = 0; i < threads; i++) {
        uint64_t first = (uint64_t)count * i / threads, end = (uint64_t)count * (i + 1) / threads;
        uint64_t word = first | end << FIELD_BITS | (uint64_t)threads << 2 * FIELD_BITS;
        atomic_store_explicit(&queues[i].word, word, memory_order_release);
    }
    atomic_fetch_add(&jobs_posted.value, 1);
    wake_sleepers(&jobs_posted);
    work(0);
    for (unsigned left = atomic_load(&tasks_left.value); left;) {
        left = wait_for_change(&tasks_left, left);
    }
    atomic_store_explicit(&is_taken, false, memory_order_release);
}
