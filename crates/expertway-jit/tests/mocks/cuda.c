// A stand-in for libcuda.so.1 that runs no kernel. It enforces the driver's rules on contexts and stream capture, and
// appends what it is asked to do to the file MOCK_TRACE. An entry point's suffix is the version of its signature.
//
// MOCK_DRIVER: the CUDA version, as 12040.  MOCK_GPUS: architectures, as "90,70".  MOCK_MISSING: an entry to lack.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kInvalidValue = 1, kNoDevice = 100, kInvalidContext = 201, kNotFound = 500, kCaptureUnsupported = 900 };
enum { kRelaxed = 2, kStaticSmem = 1024, kMaxGpus = 8 };

typedef struct {
    unsigned id;
    _Alignas(8) unsigned value[16];
} Attribute;
typedef struct {
    unsigned grid[3], block[3], smem;
    void* stream;
    Attribute* attributes;
    unsigned count;
} Config;
typedef struct {
    int max_dynamic_smem, probes_windows;
} Function;

static int archs[kMaxGpus], gpus, capturing;
static __thread int *stack[8], depth, capture_mode;

static const char* setting(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }

static int probe_windows(const void* params);

static int trace(const char* format, ...) {
    static FILE* file;
    if (!file) file = fopen(setting("MOCK_TRACE", "/dev/null"), "a");
    va_list values;
    va_start(values, format);
    vfprintf(file, format, values);
    va_end(values);
    return fflush(file);
}

#define IN_CONTEXT(result) return depth == 0 ? kInvalidContext : (result)
#define GIVE(output, value) return *(output) = (value), 0

int cuDriverGetVersion(int* version) { GIVE(version, atoi(setting("MOCK_DRIVER", "13000"))); }

#ifndef BEFORE_CUDA_12
int cuGetProcAddress_v2(const char* name, void** entry, int version, uint64_t flags, int* status) {
    char symbol[128];
    snprintf(symbol, sizeof symbol, "%s_v%d", name, version);
    void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *entry = strcmp(name, setting("MOCK_MISSING", "")) ? dlsym(self, symbol) : NULL;
    GIVE(status, *entry == NULL);
}
#endif

int cuInit_v2000(unsigned flags) {
    char* list = strdup(setting("MOCK_GPUS", "90"));
    for (char* arch = strtok(list, ","); arch && gpus < kMaxGpus; arch = strtok(NULL, ",")) archs[gpus++] = atoi(arch);
    free(list);
    return gpus ? 0 : kNoDevice;
}
int cuGetErrorName_v6000(int code, const char** text) {
    *text = code == kInvalidValue ? "CUDA_ERROR_INVALID_VALUE" : NULL;
    return *text ? 0 : kInvalidValue;
}
int cuGetErrorString_v6000(int code, const char** text) { GIVE(text, "refused by the mock"); }

int cuDeviceGetCount_v2000(int* count) { GIVE(count, gpus); }
int cuDeviceGet_v2000(int* device, int ordinal) { GIVE(device, ordinal); }
int cuDeviceGetName_v2000(char* name, int room, int device) { return snprintf(name, room, "Mock %d", device), 0; }
int cuDeviceTotalMem_v3020(size_t* bytes, int device) { GIVE(bytes, 80ull << 30); }
int cuDeviceCanAccessPeer_v4000(int* can, int device, int peer) { GIVE(can, archs[device] == archs[peer]); }
int cuDeviceGetAttribute_v2000(int* value, int attribute, int device) {
    switch (attribute) {
        case 13:
            GIVE(value, 1980000);
        case 16:
            GIVE(value, 132);
        case 36:
            GIVE(value, 2619000);
        case 37:
            GIVE(value, 5120);
        case 38:
            GIVE(value, 50 << 20);
        case 75:
            GIVE(value, archs[device] / 10);
        case 76:
            GIVE(value, archs[device] % 10);
        case 81:
            GIVE(value, 228 << 10);
        case 97:
            GIVE(value, 227 << 10);
        case 128:
            GIVE(value, getenv("MOCK_DOMAINS") != NULL);
        default:
            return kInvalidValue;
    }
}

// A device's context is the address of its place in `archs`.
int cuDevicePrimaryCtxRetain_v7000(int** context, int device) { GIVE(context, archs + device); }
int cuCtxGetCurrent_v4000(int** context) { GIVE(context, depth ? stack[depth - 1] : NULL); }
int cuCtxPushCurrent_v4000(int* context) {
    return stack[depth++] = context, trace("push %d\n", (int)(context - archs));
}
int cuCtxPopCurrent_v4000(int** context) { IN_CONTEXT((*context = stack[--depth], trace("pop\n"))); }
int cuCtxGetDevice_v2000(int* device) { IN_CONTEXT((*device = stack[depth - 1] - archs, 0)); }
int cuCtxGetId_v12000(int* context, uint64_t* id) { GIVE(id, context - archs); }

int cuModuleLoadData_v2000(void** module, const char* image) {
    if (capturing && capture_mode != kRelaxed) return kCaptureUnsupported;
    IN_CONTEXT((*module = archs, trace("load %s\n", image[0] == 0x7f ? "cubin" : image)));
}
int cuModuleUnload_v2000(void* module) { IN_CONTEXT(trace("unload\n")); }
int cuModuleGetFunction_v2000(Function** function, void* module, const char* name) {
    if (!strcmp(name, "absent")) return kNotFound;
    *function = calloc(1, sizeof(Function));
    GIVE(&(*function)->probes_windows, !strcmp(name, "expertway_probe_windows"));
}
int cuFuncGetAttribute_v2020(int* value, int attribute, Function* function) {
    return attribute == 1 ? *value = kStaticSmem, 0 : kInvalidValue;
}
int cuFuncSetAttribute_v9000(Function* function, int attribute, int value) {
    if (attribute != 8 || value + kStaticSmem > 227 << 10) return kInvalidValue;
    GIVE(&function->max_dynamic_smem, value);
}
int cuLaunchKernelEx_v11060(const Config* config, Function* function, uint64_t** params, void** extra) {
    if ((int)config->smem > function->max_dynamic_smem || extra) return kInvalidValue;
    if (function->probes_windows) IN_CONTEXT(probe_windows(params[0]));
    trace("launch %ux%ux%u of %ux%ux%u, smem %u, stream %zu, param %lu", config->grid[0], config->grid[1],
          config->grid[2], config->block[0], config->block[1], config->block[2], config->smem, (size_t)config->stream,
          *params[0]);
    for (const Attribute* a = config->attributes; a < config->attributes + config->count; ++a) {
        trace(", attribute %u = %u %u %u", a->id, a->value[0], a->value[1], a->value[2]);
    }
    IN_CONTEXT(trace("\n"));
}
int cuTensorMapEncodeTiled_v12000(char* map, int type, unsigned rank, size_t address, const uint64_t* dims,
                                  const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                                  int swizzle, int promotion, int fill) {
    if ((size_t)map % 128 || address % 16) return kInvalidValue;
    memset(map, 1, 128);
    IN_CONTEXT(
        trace("map type %d rank %u at %zu, dims %lu %lu %lu, strides %lu %lu, box %u %u %u, steps %u %u %u, "
              "modes %d %d %d %d\n",
              type, rank, address, dims[0], dims[1], dims[2], strides[0], strides[1], box[0], box[1], box[2], steps[0],
              steps[1], steps[2], interleave, swizzle, promotion, fill));
}

int cuMemAlloc_v3020(void** address, size_t bytes) {
    IN_CONTEXT(bytes == 0 || posix_memalign(address, 256, bytes) ? kInvalidValue : trace("create memory\n"));
}
int cuMemFree_v3020(void* address) { IN_CONTEXT((free(address), trace("destroy memory\n"))); }
int cuMemcpyHtoDAsync_v3020(void* to, void* from, size_t n, void* stream) { IN_CONTEXT((memcpy(to, from, n), 0)); }
int cuMemcpyDtoHAsync_v3020(void* to, void* from, size_t n, void* stream) { IN_CONTEXT((memcpy(to, from, n), 0)); }
int cuMemcpyDtoDAsync_v3020(void* to, void* from, size_t n, void* stream) { IN_CONTEXT((memcpy(to, from, n), 0)); }
int cuMemsetD8Async_v3020(void* to, uint8_t byte, size_t n, void* stream) { IN_CONTEXT((memset(to, byte, n), 0)); }

int cuStreamCreate_v2000(size_t* stream, unsigned flags) { IN_CONTEXT((*stream = 7, trace("create stream\n"))); }
int cuStreamDestroy_v4000(void* stream) { IN_CONTEXT(trace("destroy stream\n")); }
int cuStreamSynchronize_v2000(void* stream) { IN_CONTEXT(capturing ? kCaptureUnsupported : 0); }

// An event holds the number of events recorded before it, and they are 2 ms apart.
int cuEventCreate_v2000(int** event, unsigned flags) { IN_CONTEXT((*event = malloc(4), trace("create event\n"))); }
int cuEventDestroy_v4000(int* event) { IN_CONTEXT((free(event), trace("destroy event\n"))); }
int cuEventRecord_v2000(int* event, void* stream) {
    static int recorded;
    GIVE(event, recorded++);
}
int cuEventSynchronize_v2000(int* event) { IN_CONTEXT(0); }
int cuEventElapsedTime_v2000(float* milliseconds, int* start, int* end) { GIVE(milliseconds, 2.0f * (*end - *start)); }

int cuThreadExchangeStreamCaptureMode_v10010(int* mode) {
    const int previous = capture_mode;
    capture_mode = *mode;
    GIVE(mode, previous);
}
int cuStreamBeginCapture_v10010(void* stream, int mode) { IN_CONTEXT((capturing = 1, 0)); }
int cuStreamEndCapture_v10000(void* stream, void** graph) {
    if (capture_mode == kRelaxed) return kInvalidValue;  // whoever relaxed the mode did not restore it
    IN_CONTEXT((capturing = 0, *graph = archs, trace("create graph\n")));
}
int cuGraphInstantiateWithFlags_v11040(void** executable, void* graph, uint64_t flags) {
    IN_CONTEXT((*executable = archs, trace("create executable\n")));
}
int cuGraphLaunch_v10000(void* executable, void* stream) { IN_CONTEXT(trace("replay\n")); }
int cuGraphDestroy_v10000(void* graph) { IN_CONTEXT(trace("destroy graph\n")); }
int cuGraphExecDestroy_v10000(void* executable) { IN_CONTEXT(trace("destroy executable\n")); }
