// Preloaded to make the file system misbehave as MOCK_FILE_SYSTEM says. Permissions would not do, since root has none.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is(const char* fault) { return !strcmp(getenv("MOCK_FILE_SYSTEM"), fault); }

int mkdir(const char* path, mode_t mode) {
    return is("read-only") ? (errno = EROFS, -1) : mkdirat(AT_FDCWD, path, mode);
}

int rename(const char* from, const char* to) {
    if (is("rename-lost")) return 0;
    if (is("killed-before-rename") && strstr(to, ".bin")) _exit(9);
    const int result = renameat(AT_FDCWD, from, AT_FDCWD, to);
    // NFS does this when it repeats a rename whose reply was lost.
    return is("reply-lost") ? (errno = ENOENT, -1) : result;
}

int flock(int file, int operation) {
    return is("no-locks") ? (errno = ENOLCK, -1) : syscall(SYS_flock, file, operation);
}
