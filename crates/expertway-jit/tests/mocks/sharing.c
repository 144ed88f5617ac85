// The part of the mock driver that groups need, compiled after cuda.c. Shared memory is real, and the kernel that
// probes windows is run. All ranks must be threads of one process, since a fabric handle holds a file descriptor.
//
// MOCK_UUIDS: a letter for each GPU.  MOCK_DOMAINS: the same for its NVLink domain.
// MOCK_NO_IMEX: empty to refuse every allocation on the fabric, or the GPU that is refused large ones.
// MOCK_MAPPING: a fault, the GPU that maps and the GPU that owns, as "blank 1 0". A mapping is `refused`, `blank` (it
// reaches other memory) or `deaf` (it loses stores).
#include <sys/mman.h>
#include <unistd.h>

enum { kNotPermitted = 800, kFile = 1, kFabric = 8, kPage = 1 << 16, kMaxRanks = 72 };

typedef struct {
    int file, owner;
    unsigned kinds;  // 0 if it was imported, and only borrows the file
} Memory;
typedef struct {
    uint64_t plain, ordered;
} Probe;
typedef struct {
    Probe stored[kMaxRanks], loaded[kMaxRanks];
} Proof;

static int current(void) { return stack[depth - 1] - archs; }

static int has_fault(const char* fault, const Memory* memory) {
    char text[32];
    snprintf(text, sizeof text, "%s %d %d", fault, current(), memory->owner);
    return !strcmp(text, setting("MOCK_MAPPING", ""));
}

static int probe_windows(const void* params) {
    const struct {
        Proof *own, *windows[kMaxRanks];
        uint64_t secret;
        unsigned rank;
    }* p = params;
    for (int peer = 0; peer < kMaxRanks; ++peer) {
        if (!p->windows[peer]) continue;
        p->own->loaded[peer] = p->windows[peer]->stored[peer];
        p->windows[peer]->stored[p->rank] = (Probe){p->secret, p->secret};
    }
    return 0;
}

int cuDeviceGetUuid_v11040(char* uuid, int device) {
    return memset(uuid, setting("MOCK_UUIDS", "abcdefgh")[device], 16), 0;
}

int cuMemGetAllocationGranularity_v10020(size_t* bytes, void* allocation, unsigned option) { GIVE(bytes, kPage); }
int cuMemCreate_v10020(Memory** handle, size_t bytes, const unsigned* allocation, uint64_t flags) {
    const char* refused = getenv("MOCK_NO_IMEX");
    if (allocation[1] & kFabric) {
        trace("fabric allocation\n");
        if (refused && (!*refused || (atoi(refused) == current() && bytes > kPage))) return kNotPermitted;
    }
    *handle = malloc(sizeof(Memory));
    **handle = (Memory){memfd_create("mock", 0), current(), allocation[1]};
    // The file's position, which all its descriptors share, names its owner.
    lseek((*handle)->file, current(), SEEK_SET);
    return ftruncate((*handle)->file, bytes);
}
int cuMemRelease_v10020(Memory* handle) { IN_CONTEXT((handle->kinds && close(handle->file), free(handle), 0)); }
int cuMemExportToShareableHandle_v10020(int* shared, Memory* handle, unsigned kind, uint64_t flags) {
    if (!(handle->kinds & kind)) return kInvalidValue;
    GIVE(shared, kind == kFile ? dup(handle->file) : handle->file);
}
int cuMemImportFromShareableHandle_v10020(Memory** handle, size_t shared, unsigned kind) {
    const int file = kind == kFile ? (int)shared : *(int*)shared, owner = lseek(file, 0, SEEK_CUR);
    if (kind == kFabric) {
        trace("fabric import\n");
        if (getenv("MOCK_DOMAINS")[owner] != getenv("MOCK_DOMAINS")[current()]) return kNotPermitted;
    }
    *handle = malloc(sizeof(Memory));
    **handle = (Memory){file, owner, 0};
    return 0;
}
int cuMemAddressReserve_v10020(void** address, size_t bytes, size_t alignment, void* hint, uint64_t flags) {
    GIVE(address, mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}
int cuMemMap_v10020(void* address, size_t bytes, size_t offset, Memory* handle, uint64_t flags) {
    if (has_fault("refused", handle)) return kInvalidValue;
    int kind = has_fault("deaf", handle) ? MAP_PRIVATE : MAP_SHARED;
    if (has_fault("blank", handle)) kind = MAP_PRIVATE | MAP_ANONYMOUS;
    return mmap(address, bytes, PROT_READ | PROT_WRITE, kind | MAP_FIXED, handle->file, 0) != address;
}
int cuMemSetAccess_v10020(void* address, size_t bytes, void* access, size_t count) { IN_CONTEXT(0); }
int cuMemUnmap_v10020(void* address, size_t bytes) {
    static const Proof kZeros;
    IN_CONTEXT(memcmp(address, &kZeros, sizeof kZeros) ? trace("unmap dirty\n") : 0);
}
int cuMemAddressFree_v10020(void* address, size_t bytes) { IN_CONTEXT(munmap(address, bytes)); }

int cuMemHostAlloc_v2020(void** address, size_t bytes, unsigned flags) { IN_CONTEXT((*address = malloc(bytes), 0)); }
int cuMemFreeHost_v2000(void* address) { IN_CONTEXT((free(address), 0)); }
int cuStreamCreateWithPriority_v5050(size_t* stream, unsigned flags, int priority) { IN_CONTEXT((*stream = 8, 0)); }
int cuStreamWaitEvent_v3020(void* stream, void* event, unsigned flags) { IN_CONTEXT(0); }
int cuStreamIsCapturing_v10000(void* stream, unsigned* status) { GIVE(status, capturing); }
int cuEventQuery_v2000(void* event) { IN_CONTEXT(0); }
int cuCtxSynchronize_v2000(void) { IN_CONTEXT(0); }
