// Rewrites and checks /dev/vda for ever, and prints a line after each round. The disk starts empty.
//
// Only the device ever writes to the buffers of the reads, and each is checked again a round later.
// So a page that a migration has not copied again shows up as stale.

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

enum { THREADS = 4, BLOCKS = 16, BYTES = 8192, WORDS = BYTES / 8 };

static _Alignas(4096) uint64_t reads[THREADS][BLOCKS][WORDS], writes[THREADS][WORDS];
static pthread_barrier_t end_of_round;
static int disk;

// Round 0 stands for the empty disk.
static uint64_t word(uint64_t round, uint64_t offset) {
    return round ? round << 32 | offset : 0;
}

static void require(int holds, const char *what, uint64_t round, off_t offset) {
    if (holds)
        return;
    printf("FAILED: %s, at %ld in round %lu\n", what, offset, round);
    for (;;)
        pause();
}

static int is_from(uint64_t round, const uint64_t *block, off_t offset) {
    for (int at = 0; at < WORDS; at++)
        if (block[at] != word(round, offset + 8 * at))
            return 0;
    return 1;
}

static void *work(void *argument) {
    intptr_t thread = (intptr_t)argument;
    for (uint64_t round = 1;; round++) {
        for (int block = 0; block < BLOCKS; block++) {
            off_t offset = (thread * BLOCKS + block) * BYTES;
            uint64_t *in = reads[thread][block], *out = writes[thread];
            require(round < 2 || is_from(round - 2, in, offset), "stale memory", round, offset);
            require(pread(disk, in, BYTES, offset) == BYTES, "a read error", round, offset);
            require(is_from(round - 1, in, offset), "wrong data", round, offset);
            for (int at = 0; at < WORDS; at++)
                out[at] = word(round, offset + 8 * at);
            require(pwrite(disk, out, BYTES, offset) == BYTES, "a write error", round, offset);
        }
        require(round % THREADS != thread || !fdatasync(disk), "a flush error", round, 0);
        if (pthread_barrier_wait(&end_of_round) == PTHREAD_BARRIER_SERIAL_THREAD)
            printf("round %lu\n", round);
    }
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    disk = open("/dev/vda", O_RDWR | O_DIRECT);
    pthread_barrier_init(&end_of_round, NULL, THREADS);
    for (intptr_t thread = 1; thread < THREADS; thread++)
        pthread_create(&(pthread_t){0}, NULL, work, (void *)thread);
    work(0);
}
