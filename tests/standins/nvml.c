/* Just enough of libnvidia-ml for the real pynvml and nvitop. Tests set the variables through ctypes. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { OK = 0, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, GPUS = 8, SLOTS = 16 };
typedef struct { uint32_t pid; uint64_t bytes; uint32_t instance, compute; } Process;
typedef struct { uint32_t version; uint64_t total, reserved, free, used; } Memory;

uint32_t pids[GPUS][SLOTS]; /* 0 ends a list. */
uint64_t sizes[GPUS][SLOTS];
uint64_t used[GPUS];
int deny_processes, deny_memory;

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = GPUS, OK; }
/* A handle is the index plus one. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) { return *handle = index + 1, OK; }
int nvmlDeviceGetIndex(intptr_t handle, unsigned *index) { return *index = handle - 1, OK; }
int nvmlDeviceGetUUID(intptr_t handle, char *uuid, unsigned size) {
    return snprintf(uuid, size, "GPU-00000000-0000-0000-0000-00000000000%d", (int)handle - 1), OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *handle) {
    char ours[64];
    for (*handle = 1; *handle <= GPUS; ++*handle)
        if (nvmlDeviceGetUUID(*handle, ours, sizeof ours), !strcmp(ours, uuid)) return OK;
    return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo_v2(intptr_t handle, Memory *memory) {
    if (deny_memory) return NO_PERMISSION;
    memory->total = 80ull << 30, memory->reserved = 1 << 29, memory->used = used[handle - 1];
    memory->free = memory->total - memory->reserved - memory->used;
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count, Process *out) {
    if (deny_processes) return NO_PERMISSION;
    unsigned room = *count;
    for (*count = 0; *count < SLOTS && pids[handle - 1][*count]; ++*count)
        if (*count < room) out[*count] = (Process){pids[handle - 1][*count], sizes[handle - 1][*count], -1, -1};
    return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(intptr_t handle, unsigned *count, Process *out) { return *count = 0, OK; }
int nvmlDeviceGetProcessUtilization(intptr_t handle, void *out, unsigned *count, uint64_t since) { return NOT_FOUND; }
