// What another framework does in C: call a deleter from threads of its own, and supply one.
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

#define API __attribute__((visibility("default")))

struct call {
  void (*deleter)(void *);
  void *self;
};

static void *run(void *argument) {
  struct call *call = argument;
  call->deleter(call->self);
  return 0;
}

API intptr_t delete_on_new_thread(void (*deleter)(void *), void *self) {
  struct call call = {deleter, self};
  pthread_t thread;
  return pthread_create(&thread, 0, run, &call) || pthread_join(thread, 0);
}

static atomic_long deletions;

API void count_deletion(void *self) { deletions++; }

API intptr_t deletions_so_far(void) { return deletions; }
