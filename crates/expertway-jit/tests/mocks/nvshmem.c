// A stand-in for the host library of NVSHMEM 3.MINOR.1, for one PE. Like the real one, it opens its bootstrap plugin by
// bare name, calls functions that it also exports, and reports success from an init that got only part of the way.
//
// MOCK_NVSHMEM_STATUS: how far init gets.  MOCK_NVSHMEM_STARTED: another library has started it.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TRACE(...)                                      \
    do {                                                \
        FILE* trace = fopen(getenv("MOCK_TRACE"), "a"); \
        fprintf(trace, __VA_ARGS__);                    \
        fclose(trace);                                  \
    } while (0)

typedef struct {
    int version;
    char internal[124];
} Id;
typedef struct {
    int version;
    void* mpi_comm;
    struct {
        int version;
        struct {
            int version;
            const Id* id;
            int pe, pes;
        } uid;
        int device;
        char reserved[92];
    } args;
} Attributes;

static int status;

int nvshmem_minor(void) { return MINOR; }
void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) { *major = 3, *minor = MINOR, *patch = 1; }
int nvshmemx_init_status(void) { return getenv("MOCK_NVSHMEM_STARTED") ? 2 : status; }

static int has_context(void) {
    void* context = NULL;
    ((int (*)(void**))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent_v4000"))(&context);
    return context != NULL;
}

static int plugin_minor(void) {
    const char* named = getenv("NVSHMEM_BOOTSTRAP_UID_PLUGIN");
    void* plugin = dlopen(named ? named : "nvshmem_bootstrap_uid.so.3", RTLD_NOW);
    return ((int (*)(void))dlsym(plugin, "nvshmemi_bootstrap_plugin_init"))();
}

static void trace_options(void) {
    const char *ibgda = getenv("NVSHMEM_IB_ENABLE_IBGDA"), *nccl = getenv("NVSHMEM_DISABLE_NCCL"),
               *nvls = getenv("NVSHMEM_DISABLE_NVLS");
    TRACE("options %s %s %s\n", ibgda ? ibgda : "-", nccl ? nccl : "-", nvls ? nvls : "-");
}

int nvshmemx_get_uniqueid(Id* id) {
    trace_options();
    TRACE("id version %x, host 3.%d, plugin 3.%d\n", id->version, nvshmem_minor(), plugin_minor());
    return strcpy(id->internal, "job"), 0;
}

int nvshmemx_set_attr_uniqueid_args(int pe, int pes, const Id* id, Attributes* attributes) {
    return attributes->args.uid.id = id, attributes->args.uid.pe = pe, attributes->args.uid.pes = pes, 0;
}

int nvshmemx_hostlib_init_attr(unsigned flags, Attributes* a) {
    trace_options();
    TRACE("init %s as %d of %d, flags %u, versions %x %x %x, device %d, plugin 3.%d\n", a->args.uid.id->internal,
          a->args.uid.pe, a->args.uid.pes, flags, a->version, a->args.version, a->args.uid.version, a->args.device,
          plugin_minor());
    status = !has_context() ? 1 : getenv("MOCK_NVSHMEM_STATUS") ? atoi(getenv("MOCK_NVSHMEM_STATUS")) : 2;
    return 0;
}

void* nvshmem_malloc(size_t bytes) {
    if (status < 2) exit(255);
    return bytes >> 40 ? NULL : malloc(bytes);
}

int nvshmemx_cumodule_init(void* module) {
    TRACE("module\n");
    return !module || !has_context();
}
