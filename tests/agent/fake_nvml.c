/* A stand-in for libnvidia-ml.so.1 with two GPUs, for the real nvidia-ml-py to load.
   A file in the folder $FAKE_NVML makes a fault of GPU 1: lost, hot, ecc, hang, or xid with a number in it. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, TIMEOUT = 10, GPU_IS_LOST = 15 };
typedef struct { int *device; unsigned long long type, data; } event;
static int gpus[] = {0, 1}, registered;

static char *path(const char *name) {
    static char joined[4096];
    snprintf(joined, sizeof joined, "%s/%s", getenv("FAKE_NVML"), name);
    return joined;
}
static int has(int *gpu, const char *fault) { return *gpu == 1 && access(path(fault), F_OK) == 0; }
static int answer(int *gpu) {
    while (has(gpu, "hang")) usleep(50000);
    return has(gpu, "lost") ? GPU_IS_LOST : SUCCESS;
}

int nvmlInitWithFlags(int flags) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "an error"; }
int nvmlDeviceGetCount_v2(int *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(int index, int **gpu) { *gpu = gpus + index; return SUCCESS; }
int nvmlDeviceGetUUID(int *gpu, char *uuid, int size) { snprintf(uuid, size, "GPU-%d", *gpu); return answer(gpu); }
int nvmlEventSetCreate(int **set) { *set = &registered; return SUCCESS; }
int nvmlDeviceRegisterEvents(int *gpu, unsigned long long types, int *set) { *set |= types == 8; return SUCCESS; }

int nvmlEventSetWait_v2(int *set, event *found, int milliseconds) {
    FILE *file = *set ? fopen(path("xid"), "r") : NULL;
    if (!file) return TIMEOUT;
    int read = fscanf(file, "%llu", &found->data);
    fclose(file);
    if (read != 1) return TIMEOUT;
    unlink(path("xid"));
    found->device = gpus + 1;
    return SUCCESS;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(int *gpu, unsigned long long *reasons) {
    *reasons = has(gpu, "hot") ? 0x48 : 0x5; /* Being idle or at the power cap is no fault. */
    return answer(gpu);
}

int nvmlDeviceGetTotalEccErrors(int *gpu, int kind, int counter, unsigned long long *count) {
    *count = 2 + has(gpu, "ecc");
    return *gpu == 0 ? NOT_SUPPORTED : answer(gpu);
}
