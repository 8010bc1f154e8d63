// A thread that carries out operations once the streams of all their ranks have reached them.
#include "standin.h"
#include <pthread.h>
#include <signal.h>

static bool running;

// The link to c's oldest started operation of a kind and peer, or to its oldest collective if kind is below SEND.
static Op **find(Comm *c, Kind kind, int peer) {
    if (!c || c->dead || c->state) return NULL;
    for (Op **op = &c->ops; *op && (*op)->launch <= c->admitted; op = &(*op)->next)
        if (kind < SEND ? (*op)->kind < SEND : (*op)->kind == kind && (*op)->peer == peer) return op;
    return NULL;
}

static void finish(Op **link) {
    Op *op = *link;
    *link = op->next;
    free(op);
}

static int run_collective(World *w) {
    Op **links[MAX_RANKS], *ops[MAX_RANKS];
    for (int r = 0; r < w->size; r++) {
        if (!(links[r] = find(w->ranks[r], ALL_REDUCE, 0))) return OK;
        Op *a = ops[r] = *links[r], *b = ops[0];
        REQUIRE(a->kind == b->kind && a->count == b->count && a->type == b->type && a->reduction == b->reduction && a->peer == b->peer);
        REQUIRE(a->captured == b->captured);
    }
    Kind kind = ops[0]->kind;
    size_t part = ops[0]->count * width_of(ops[0]->type), size = kind == ALL_GATHER ? part * w->size : part;
    char *results = malloc(size * w->size); // since a source may be a destination
    for (int r = 0; r < w->size; r++) {
        char *out = results + r * size;
        if (kind == BROADCAST) memcpy(out, ops[ops[0]->peer]->src, part);
        else if (kind == ALL_GATHER) for (int from = 0; from < w->size; from++) memcpy(out + from * part, ops[from]->src, part);
        else reduce(out, ops, w->size, kind == REDUCE_SCATTER ? r * ops[0]->count : 0);
    }
    for (int r = 0; r < w->size; r++) {
        memcpy(ops[r]->dst, results + r * size, size);
        finish(links[r]);
    }
    free(results);
    return OK;
}

static int run_send(Comm *c, int to) {
    Op **send = find(c, SEND, to), **recv = find(c->world->ranks[to], RECV, c->rank);
    if (!send || !recv) return OK;
    REQUIRE((*send)->count == (*recv)->count && (*send)->type == (*recv)->type && (*send)->captured == (*recv)->captured);
    memmove((*recv)->dst, (*send)->src, (*send)->count * width_of((*send)->type));
    finish(send);
    finish(find(c->world->ranks[to], RECV, c->rank)); // again, as it may have hung from the send
    return OK;
}

static void advance(Comm *c) {
    admit_launch(c);
    if (c->rank == 0) run_collective(c->world);
    for (int to = 0; to < c->world->size; to++) run_send(c, to);
    if (!c->ops || c->ops->launch > c->admitted) __atomic_store_n(&c->flags->done, c->admitted, __ATOMIC_SEQ_CST);
}

static void *engine(void *unused) {
    for (;; usleep(50)) {
        LOCKED;
        running = false;
        for (Comm *c = comms; c; c = c->next)
            if (!c->dead) running = true, advance(c);
        if (!running) return unused;
    }
}

void start_engine(void) {
    if (running) return;
    sigset_t all, before; // Go's signal handlers are not for this thread.
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    running = !pthread_create(&thread, NULL, engine, NULL) && !pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
