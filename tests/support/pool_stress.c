/* Three callers compete for the pool, with pauses in which its workers fall asleep.
 * With an argument, tasks share a counter, which the sanitizer has to notice. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "thread_pool.h"

enum { CALLERS = 3, ROUNDS = 1500, MOST_TASKS = 37, MOST_THREADS = 5 };

typedef struct {
    int done[MOST_TASKS], by_thread[MOST_THREADS];
} tally;

static int races;

static void count(void *context, int32_t task, int32_t thread) {
    tally *t = context;
    t->done[task]++;
    t->by_thread[races ? 0 : thread]++;
    if (task % 16 == 15) usleep(1);
}

static void *call(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        const int tasks = round % (MOST_TASKS + 1);
        tally t = {{0}, {0}};
        int total = 0;
        pool_run(count, &t, tasks, 1 + round % MOST_THREADS);
        for (int i = 0; i < MOST_THREADS; i++) total += t.by_thread[i];
        for (int i = 0; i < MOST_TASKS; i++) {
            if (!races && (t.done[i] != (i < tasks) || total != tasks)) abort();
        }
        if (round % 50 == 0) usleep(1000);
    }
    return unused;
}

int main(int argc, char **argv) {
    pthread_t callers[CALLERS];
    (void)argv;
    races = argc > 1;
    for (int i = 0; i < CALLERS; i++) pthread_create(callers + i, NULL, call, NULL);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    return 0;
}
