/* Runs ring.h between two processes, for a processor on which no Python is at hand.
 *
 * The parent sends numbered requests of many lengths, and revokes some. The child checks each byte
 * and claims what it can. Both sleep whenever they must wait, so a lost wake-up hangs until the alarm.
 */

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "yatta/_wire/ring.h"

#define REQUESTS 300000
#define RING_BYTES 512
#define MAX_LENGTH 400
#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

static void transfer_all(ring_end *end, int socket, char *bytes, int64_t count) {
    while (count) {
        int64_t available = ring_available(end);
        char ignored[64];
        CHECK(available != RING_CORRUPT);
        if (!available) {
            ring_ask_to_wake(end);
            if (!ring_available(end)) CHECK(read(socket, ignored, sizeof ignored) > 0);
            ring_stay_awake(end);
            continue;
        }
        if (available > count) available = count;
        ring_transfer(end, bytes, available);
        if (ring_must_wake(end)) send(socket, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
        bytes += available, count -= available;
    }
}

static int fill(char *bytes, int number) {
    int length = 1 + (unsigned)number * 2654435761u % MAX_LENGTH;
    for (int at = 0; at < length; at++) bytes[at] = (char)(number + at);
    return length;
}

int main(void) {
    void *memory = mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char sent[MAX_LENGTH], received[MAX_LENGTH];
    int sockets[2], status;
    long claimed = 0, revoked = 0;
    ring_end end;
    CHECK(memory != MAP_FAILED && !socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    FILE *counts = tmpfile();
    ring_format(memory);
    pid_t child = fork();
    alarm(120);
    ring_attach(&end, memory, RING_BYTES, child != 0);
    for (int number = 0; number < REQUESTS; number++) {
        int length = fill(sent, number);
        if (child) {
            ring_grant(&end, 1);
            transfer_all(&end, sockets[0], sent, length);
            if (number % 7 == 0) revoked += ring_revoke(&end);
        } else {
            transfer_all(&end, sockets[1], received, length);
            CHECK(!memcmp(sent, received, length));
            claimed += ring_claim(&end);
        }
    }
    if (!child) return fwrite(&claimed, sizeof claimed, 1, counts) != 1;

    CHECK(wait(&status) == child && status == 0);
    rewind(counts);
    CHECK(fread(&claimed, sizeof claimed, 1, counts) == 1);
    revoked += ring_revoke(&end);
    CHECK(claimed > 0 && revoked > 0 && claimed + revoked == REQUESTS);
    for (int byte = 0; byte <= 0xff; byte += 0xff) {
        memset(memory, byte, RING_BYTES);
        CHECK(ring_available(&end) == RING_CORRUPT && ring_claim(&end) == RING_CORRUPT);
        CHECK(ring_revoke(&end) == RING_CORRUPT);
    }
    printf("%ld claimed and %ld revoked\n", claimed, revoked);
}
