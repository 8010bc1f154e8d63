// The work behind streams. It runs at once where it can, and a thread retries whatever has to wait.
#include "standin.h"
#include <pthread.h>
#include <signal.h>

Queue *queues; // never freed, so that work and marks outlive their stream
static bool retrying;

Queue *new_queue(int gpu, int priority) {
    Queue *q = calloc(1, sizeof *q);
    *q = (Queue){.next = queues, .id = queues ? queues->id + 1 : 1, .gpu = gpu, .priority = priority};
    return queues = q;
}

// Returns whether work remains. After a fault, none ever runs.
static bool advance(void) {
    bool remains = false;
    for (Queue *q = queues; q && !fault; q = q->next) {
        for (Op *op; (op = q->first) && op->run(op); q->finished++) {
            q->first = op->next;
            free(op);
        }
        remains |= q->first != NULL;
    }
    return remains;
}

static void *retry(void *unused) {
    for (;; usleep(20)) {
        LOCKED;
        if (!(retrying = advance())) return unused;
    }
}

static void start_retrying(void) {
    sigset_t all, before; // Go's signal handlers are not for this thread.
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, retry, NULL)) abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
    retrying = true;
}

void enqueue(Queue *q, Op op) {
    Op *copy = malloc(sizeof op);
    *copy = op;
    copy->next = NULL;
    if (q->capture) {
        capture_op(q, copy);
        return;
    }
    *(q->first ? &q->last->next : &q->first) = copy;
    q->last = copy;
    q->queued++;
    if (advance() && !retrying) start_retrying();
}

Mark end_of(Queue *q) { return (Mark){q, q->queued}; }

bool passed(Mark mark) { return !mark.queue || mark.queue->finished >= mark.count; }

bool in_use(uintptr_t addr, size_t size) {
    advance();
    for (Queue *q = queues; q; q = q->next)
        for (Op *op = q->first; op; op = op->next)
            if (overlaps(addr, size, op->dst, op->size) || overlaps(addr, size, op->src, op->size)) return true;
    return false;
}
