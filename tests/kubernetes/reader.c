/* With no arguments, waits for ever, as a pause container does.
 * `reader FILE [GATE]` maps FILE and prints a digest. Until the file GATE exists, it reads 4 MiB a second. */
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void stop(int signal_number) { _exit(signal_number != SIGTERM); }

int main(int count, char **arguments) {
    signal(SIGTERM, stop);
    while (count < 2) pause();
    struct stat status;
    int file = open(arguments[1], O_RDONLY);
    if (file < 0 || fstat(file, &status)) return perror("open"), 1;
    const uint64_t *words = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (words == MAP_FAILED) return perror("mmap"), 1;
    uint64_t digest = 0;
    for (off_t index = 0; index < status.st_size / 8; index++) {
        if (count > 2 && index % (1 << 17) == 0 && access(arguments[2], F_OK)) usleep(250000);
        digest = (digest ^ words[index]) * 1099511628211u;
    }
    printf("%016lx\n", digest);
    return 0;
}
