// Runs every task of one kernel, on arguments in a file that it changes in place. See qemu.py for the layout.
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void gpullm_kernel(int64_t *arguments, int64_t task, int64_t tasks, void *scratch);

int main(int count, char **words) {
    int file = open(words[1], O_RDWR);
    int64_t *cells = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    int64_t tasks = cells[0], pointers = cells[2], *arguments = cells + 3;
    void *scratch = aligned_alloc(64, cells[1] / 64 * 64 + 64);
    for (int at = 0; pointers >> at; at++)
        if (pointers >> at & 1) arguments[at] += (int64_t)cells;
    for (int64_t task = 0; task < tasks; task++) gpullm_kernel(arguments, task, tasks, scratch);
}
