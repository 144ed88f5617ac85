// A stand-in for nvJitLink MAJOR.MINOR, whose image is its inputs' text. It refuses LTO-IR that begins with the number
// of a later version, such as 1305. Each link is appended to the file MOCK_TRACE, and then takes MOCK_COMPILE_MS.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    char image[512];
    const char* error;
} Link;

int nvJitLinkVersion(unsigned* major, unsigned* minor) { return *major = MAJOR, *minor = MINOR, 0; }
int nvJitLinkCreate(Link** link, unsigned count, const char** options) {
    return *link = calloc(1, sizeof(Link)), (*link)->error = "", 0;
}
int nvJitLinkDestroy(Link** link) { return free(*link), 0; }

int nvJitLinkAddData(Link* link, int type, const char* data, size_t bytes, const char* name) {
    char* end = strchr(link->image, 0);
    sprintf(end, "%.*s + ", (int)bytes, data);
    if (atoi(end) <= 100 * MAJOR + MINOR) return 0;
    return link->error = "may need newer version of nvJitLink library\n", 14;
}

int nvJitLinkComplete(Link* link) {
    if (strstr(link->image, "damaged")) return link->error = "error: undefined reference to nvshmem_quiet\n", 6;
    sprintf(strchr(link->image, 0), "nvJitLink %d.%d", MAJOR, MINOR);
    FILE* trace = fopen(getenv("MOCK_TRACE"), "a");
    fprintf(trace, "link %s\n", link->image);
    fclose(trace);
    if (getenv("MOCK_COMPILE_MS")) usleep(1000 * atoi(getenv("MOCK_COMPILE_MS")));
    return 0;
}

#define OUTPUT(Name, text)                                                                         \
    int nvJitLinkGet##Name##Size(Link* link, size_t* size) { return *size = strlen(text) + 1, 0; } \
    int nvJitLinkGet##Name(Link* link, char* bytes) { return strcpy(bytes, text), 0; }

OUTPUT(LinkedCubin, link->image)
OUTPUT(ErrorLog, link->error)
OUTPUT(InfoLog, "ptxas info    : Used 56 registers\n")
