/* A ring of bytes in shared memory, with one writer and one reader, and a count of tasks.
 *
 * Every access to shared memory is in this file. None trusts what it reads there: each end keeps
 * its own position privately, and checks the other's before it uses it. Positions and counts start
 * at RING_ORIGIN, so that memory which has been zeroed does not pass for a valid state.
 *
 * Why each memory order is enough:
 *
 * - Bytes. An end copies, and then stores its position with release. The other loads that position
 *   with acquire, and then copies. So a reader sees whole bytes, and a writer overwrites only bytes
 *   that have been read. An end that dies before its store has published nothing.
 * - Wake-ups. A sleeper stores `awake`, and then loads the other's position. A waker stores its
 *   position, and then loads the other's `awake`. Release and acquire would let both loads overtake
 *   the stores, so each has a sequentially consistent fence in between. Whichever fence is later,
 *   the load after it sees the other's store: the sleeper finds the work, or else is woken.
 * - Claims. `unclaimed` changes only by read-modify-write, and those of one word have a single
 *   order, even when relaxed. So each task is either claimed or revoked. A grant is made before the
 *   position that publishes its request, so a worker that has the request sees the grant. A claim is
 *   acquire, so nothing that the task does can come before it.
 *
 * tests/wire/test_protocol_model.py checks these steps in every order.
 */

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define RING_ORIGIN ((uint64_t)0x5961747461 << 24)
#define RING_AWAKE ((uint64_t)0x6177616b65)
#define RING_MAX_UNCLAIMED ((uint64_t)1 << 32)
#define RING_CORRUPT (-1)

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "a lock would not be shared between processes");

/* Each word has a cache line of its own, as different cores write them at different times. */
typedef struct {
    _Alignas(64) _Atomic uint64_t position;
    _Alignas(64) _Atomic uint64_t awake;
} ring_side;

typedef struct {
    ring_side writer, reader;
    _Alignas(64) _Atomic uint64_t unclaimed;
    _Alignas(64) char data[];
} ring_shared;

/* One end's private view. */
typedef struct {
    ring_shared *shared;
    ring_side *own, *other;
    uint64_t capacity, position;
    bool is_writer;
} ring_end;

static inline void ring_format(void *memory) {
    ring_shared *shared = memory;
    atomic_init(&shared->writer.position, RING_ORIGIN);
    atomic_init(&shared->reader.position, RING_ORIGIN);
    atomic_init(&shared->unclaimed, RING_ORIGIN);
    atomic_init(&shared->writer.awake, RING_AWAKE);
    atomic_init(&shared->reader.awake, 0);
}

static inline void ring_attach(ring_end *end, void *memory, uint64_t size, bool is_writer) {
    ring_shared *shared = end->shared = memory;
    end->own = is_writer ? &shared->writer : &shared->reader;
    end->other = is_writer ? &shared->reader : &shared->writer;
    end->capacity = size - sizeof(ring_shared);
    end->position = RING_ORIGIN;
    end->is_writer = is_writer;
}

/* How many bytes this end may write or read now, or RING_CORRUPT. */
static inline int64_t ring_available(const ring_end *end) {
    uint64_t other = atomic_load_explicit(&end->other->position, memory_order_acquire);
    uint64_t used = end->is_writer ? end->position - other : other - end->position;
    if (used > end->capacity) return RING_CORRUPT;
    return end->is_writer ? end->capacity - used : used;
}

/* Copy bytes into the ring or out of it, and publish that. `count` must be available. */
static inline void ring_transfer(ring_end *end, char *bytes, uint64_t count) {
    char *data = end->shared->data;
    uint64_t start = (end->position - RING_ORIGIN) % end->capacity;
    uint64_t first = count < end->capacity - start ? count : end->capacity - start;
    if (end->is_writer) {
        memcpy(data + start, bytes, first);
        memcpy(data, bytes + first, count - first);
    } else {
        memcpy(bytes, data + start, first);
        memcpy(bytes + first, data, count - first);
    }
    end->position += count;
    atomic_store_explicit(&end->own->position, end->position, memory_order_release);
}

/* After a transfer: whether the other end must be woken. It is true once for each sleep. */
static inline bool ring_must_wake(ring_end *end) {
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load_explicit(&end->other->awake, memory_order_relaxed) != RING_AWAKE
        && atomic_exchange_explicit(&end->other->awake, RING_AWAKE, memory_order_relaxed) != RING_AWAKE;
}

/* Ask to be woken by the other end's next transfer. Check `ring_available` again before sleeping. */
static inline void ring_ask_to_wake(ring_end *end) {
    atomic_store_explicit(&end->own->awake, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static inline void ring_stay_awake(ring_end *end) {
    atomic_store_explicit(&end->own->awake, RING_AWAKE, memory_order_relaxed);
}

static inline void ring_grant(ring_end *end, uint64_t tasks) {
    atomic_fetch_add_explicit(&end->shared->unclaimed, tasks, memory_order_relaxed);
}

/* Take every unclaimed task back. Returns how many, or RING_CORRUPT. */
static inline int64_t ring_revoke(ring_end *end) {
    uint64_t word = atomic_exchange_explicit(&end->shared->unclaimed, RING_ORIGIN, memory_order_relaxed);
    return word - RING_ORIGIN < RING_MAX_UNCLAIMED ? (int64_t)(word - RING_ORIGIN) : RING_CORRUPT;
}

/* Take one task. Returns 1, or 0 if they have been revoked, or RING_CORRUPT. */
static inline int ring_claim(ring_end *end) {
    _Atomic uint64_t *unclaimed = &end->shared->unclaimed;
    uint64_t word = atomic_load_explicit(unclaimed, memory_order_relaxed);
    do {
        if (word - RING_ORIGIN >= RING_MAX_UNCLAIMED) return RING_CORRUPT;
        if (word == RING_ORIGIN) return 0;
    } while (!atomic_compare_exchange_weak_explicit(
        unclaimed, &word, word - 1, memory_order_acquire, memory_order_relaxed));
    return 1;
}

/* Tell the core that this is a spin, so that it yields to its other hardware thread. */
static inline void ring_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
