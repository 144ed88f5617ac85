// A stand-in for NCCL that moves nothing. It enforces the rules of a non-blocking communicator, and appends each
// breach, start and end to the file MOCK_TRACE. A call stays in progress for three looks at it.
//
// MOCK_NCCL: "stuck N" or "broken N", for call N of each communicator. The start is call 0, and each group is the next.
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kInvalidArgument = 4, kRemoteError = 6, kInProgress = 7 };

typedef struct {
    char bytes[128];
} Id;
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_ctas, max_ctas;
    const char* net_name;
    int split_share, traffic_class;
} Config;
typedef struct {
    atomic_int inside;
    int calls, looks_left, has_ended;
} Comm;

static __thread Comm *grouped, *unjoined;

static const char* setting(const char* name) { return getenv(name) ? getenv(name) : "unset"; }

// The driver may have written half a line.
static void trace(const char* verb, const char* text) {
    FILE* file = fopen(setting("MOCK_TRACE"), "a");
    fprintf(file, "\nnccl %s %s\n", verb, text);
    fclose(file);
}

static int is_call(const char* fault, const Comm* comm) {
    char text[32];
    snprintf(text, sizeof text, "%s %d", fault, comm->calls);
    return !strcmp(text, setting("MOCK_NCCL"));
}

// Takes long enough for another thread's call to overlap it.
static void use(Comm* comm, int must_be_idle) {
    if (atomic_fetch_add(&comm->inside, 1)) trace("breach", "two calls at once");
    usleep(1000);
    if (comm->has_ended) trace("breach", "a call after the end");
    if (must_be_idle && comm->looks_left) trace("breach", "a call while another is in progress");
    atomic_fetch_sub(&comm->inside, 1);
}

static int begin(Comm* comm) { return unjoined = comm, comm->looks_left = 3, kInProgress; }

int ncclGetVersion(int* code) { return *code = 22809, 0; }
const char* ncclGetErrorString(int status) { return status == kRemoteError ? "the mock's peer has gone" : "misuse"; }
int ncclGetUniqueId(Id* id) { return 0; }

int ncclCommInitRankConfig(Comm** comm, int ranks, Id id, int rank, const Config* config) {
    if (config->size != sizeof *config || config->magic != 0xcafebeef || config->version < 21400)
        return kInvalidArgument;
    if (config->blocking || config->max_ctas != INT_MIN || config->traffic_class != INT_MIN) return kInvalidArgument;
    char text[64];
    snprintf(text, sizeof text, "%s %s", setting("NCCL_GRAPH_REGISTER"), setting("NCCL_LAUNCH_ORDER_IMPLICIT"));
    trace("start", text);
    return begin(*comm = calloc(1, sizeof(Comm)));
}

int ncclCommGetAsyncError(Comm* comm, int* status) {
    use(comm, 0);
    if (comm->looks_left && !is_call("stuck", comm)) --comm->looks_left;
    return *status = comm->looks_left ? kInProgress : is_call("broken", comm) ? kRemoteError : 0, 0;
}
int ncclCommCount(Comm* comm, int* count) { return use(comm, 1), unjoined = NULL, 0; }

int ncclGroupStart(void) {
    if (unjoined) trace("breach", "the last call's state is still on this thread");
    return grouped = NULL, 0;
}
int ncclSend(void* data, size_t count, int type, int peer, Comm* comm, void* stream) {
    return use(grouped = comm, 1), 0;
}
int ncclRecv(void* data, size_t count, int type, int peer, Comm* comm, void* stream) {
    return use(grouped = comm, 1), 0;
}
int ncclGroupEnd(void) {
    if (!grouped) return 0;
    use(grouped, 1), ++grouped->calls;
    if (is_call("stuck", grouped)) trace("stuck", "");
    return begin(grouped);
}

int ncclCommAbort(Comm* comm) { return use(comm, 0), comm->has_ended = 1, trace("end", "abort"), 0; }
int ncclCommDestroy(Comm* comm) { return use(comm, 1), comm->has_ended = 1, trace("end", "destroy"), 0; }
