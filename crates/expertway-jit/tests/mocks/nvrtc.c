// A stand-in for NVRTC MAJOR.MINOR, whose image is a line of text that says how it was made. Like the real one, it
// compiles only if its builtins can be opened by bare name. Each compile is appended to the file MOCK_TRACE, and then
// takes MOCK_COMPILE_MS.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    char name[128], image[256];
} Program;

static const int kArchs[] = {75, 80, 86, 89, 90, 100, 120};
enum { kArchCount = 100 * MAJOR + MINOR >= 1208 ? 7 : 5 };

int nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = MINOR, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = kArchCount, 0; }
int nvrtcGetSupportedArchs(int* archs) { return memcpy(archs, kArchs, kArchCount * sizeof(int)), 0; }
const char* nvrtcGetErrorString(int status) { return "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE"; }

int nvrtcCreateProgram(Program** program, const char* text, const char* name, int count, void* headers, void* names) {
    *program = calloc(1, sizeof(Program));
    snprintf((*program)->name, sizeof(*program)->name, "%s", name);
    return 0;
}
int nvrtcDestroyProgram(Program** program) { return free(*program), 0; }

int nvrtcCompileProgram(Program* program, int count, const char** options) {
    char builtins[64];
    snprintf(builtins, sizeof builtins, "libnvrtc-builtins.so.%d.%d", MAJOR, MINOR);
    if (!dlopen(builtins, RTLD_NOW | RTLD_NOLOAD)) return 7;
    const char *target = "", *path = "";
    for (int i = 0; i < count; ++i) {
        if (!strncmp(options[i], "-arch=", 6)) target = options[i] + 6;
        if (!strncmp(options[i], "-DEW_ARCH=", 10)) path = options[i] + 2;
    }
    snprintf(program->image, sizeof program->image, "%s %s %s by %d.%d", program->name, path, target, MAJOR, MINOR);
    FILE* trace = fopen(getenv("MOCK_TRACE"), "a");
    fprintf(trace, "compile %s\n", program->image);
    fclose(trace);
    if (getenv("MOCK_COMPILE_MS")) usleep(1000 * atoi(getenv("MOCK_COMPILE_MS")));
    return 0;
}

#define OUTPUT(Name, text)                                                                           \
    int nvrtcGet##Name##Size(Program* program, size_t* size) { return *size = strlen(text) + 1, 0; } \
    int nvrtcGet##Name(Program* program, char* bytes) { return strcpy(bytes, text), 0; }

OUTPUT(CUBIN, program->image)
OUTPUT(PTX, program->image)
OUTPUT(LTOIR, program->image)
OUTPUT(ProgramLog, "ptxas info    : Used 32 registers\n")
