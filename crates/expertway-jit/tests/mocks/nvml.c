// A stand-in for libnvidia-ml.so.1. GPU i has the UUID that sharing.c gives it by default, and is in the NVLink domain
// MOCK_DOMAINS[i]. A dash there stands for a GPU that is in no cluster.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    unsigned version;
    char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
    unsigned health;
} FabricInfo;

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, size_t* device) {
    unsigned letter;
    int length = 0;
    sscanf(uuid, "GPU-%2x%*6x-%*4x-%*4x-%*4x-%*12x%n", &letter, &length);
    return length == 40 ? *device = letter - 'a', 0 : 2;
}

// All domains are cliques of one cluster.
int nvmlDeviceGetGpuFabricInfoV(size_t device, FabricInfo* info) {
    if (info->version != (sizeof *info | 2 << 24)) return 25;
    const char domain = getenv("MOCK_DOMAINS")[device];
    memset(info->cluster, domain != '-', 16);
    return info->status = 0, info->clique = domain, info->state = 3, 0;
}
