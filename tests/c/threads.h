/* A parallel_for that is hard on its tasks: two threads take turns at the smallest ranges that it
 * may choose, last first. */
#ifndef THREADS_H
#define THREADS_H

#include <pthread.h>

#include "scatterops.h"

typedef struct turns {
    int64_t begin, end, grain;
    scatterops_task task;
    void *state;
} turns;

static void *take_turns(void *given) {
    const turns *own = given;
    for (int64_t end = own->end; end > own->begin; end -= 2 * own->grain)
        own->task(end - own->grain > own->begin ? end - own->grain : own->begin, end, own->state);
    return NULL;
}

static int32_t on_two_threads(int64_t begin, int64_t end, int64_t grain, scatterops_task task,
                              void *state) {
    turns first = {begin, end, grain, task, state};
    turns second = {begin, end - grain, grain, task, state};
    pthread_t thread;
    if (pthread_create(&thread, NULL, take_turns, &second))
        return 1;
    take_turns(&first);
    return pthread_join(thread, NULL);
}

#endif
