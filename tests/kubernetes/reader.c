/* With no arguments, waits for ever, as a pause container does.
 * `reader FILE [GATE]` maps FILE and prints a digest. Until the file GATE exists, it reads 4 MiB a second.
 * `reader --save FILE TEXT` writes TEXT under another name, and renames that to FILE. */
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void stop(int signal_number) { _exit(signal_number != SIGTERM); }

static int save(const char *path, const char *text) {
    char temporary[4096];
    snprintf(temporary, sizeof temporary, "%s.tmp", path);
    FILE *file = fopen(temporary, "w");
    if (!file || fputs(text, file) < 0 || fclose(file) || rename(temporary, path)) return perror("save"), 1;
    return puts("saved") < 0;
}

int main(int count, char **arguments) {
    signal(SIGTERM, stop);
    while (count < 2) pause();
    if (count == 4 && !strcmp(arguments[1], "--save")) return save(arguments[2], arguments[3]);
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
