/* The NVML stand-in, with the further queries that `memwatch top` makes through nvitop. */
#define nvmlDeviceGetMemoryInfo_v2 supported_memory_info
#define nvmlDeviceGetHandleByIndex_v2 permitted_handle
#include "nvml.c"
#undef nvmlDeviceGetMemoryInfo_v2
#undef nvmlDeviceGetHandleByIndex_v2

enum { STATUS_NOT_SUPPORTED = 3, STATUS_NO_PERMISSION = 4 };

/* While this is set, no GPU supports the queries of its name, memory and utilisation. */
int unsupported;
/* While this is set, the last GPU cannot be opened. */
int deny_last_gpu;

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) {
    return deny_last_gpu && index == GPUS - 1 ? STATUS_NO_PERMISSION : permitted_handle(index, handle);
}

int nvmlDeviceGetMemoryInfo_v2(intptr_t handle, void *memory) {
    return unsupported ? STATUS_NOT_SUPPORTED : supported_memory_info(handle, memory);
}

int nvmlDeviceGetName(intptr_t handle, char *name, unsigned size) {
    snprintf(name, size, "NVIDIA H100 80GB HBM3");
    return unsupported ? STATUS_NOT_SUPPORTED : OK;
}

/* GPU n is 10 n percent busy. */
int nvmlDeviceGetUtilizationRates(intptr_t handle, unsigned rates[2]) {
    rates[0] = rates[1] = 10 * (handle - 1);
    return unsupported ? STATUS_NOT_SUPPORTED : OK;
}
