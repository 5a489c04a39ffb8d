/* As much of NVML as an agent calls. Each line of the file that STUB_GPUS names is a GPU:
 *
 *     MINOR PERCENT BYTES ERRORS STATUS
 *
 * A GPU's name is `Stub Model` and its minor number. The file `open` exists while the library is in use.
 * While the folder `driver/nvidia-caps` exists, each GPU is in MIG mode, with two instances.
 * STATUS is what calls about it return. With -1 they make the file `hung`, and never return.
 * A file `xidMINOR` holds the number of an Xid error, and is removed when that is delivered.
 * While the file `decoding` exists, each GPU decodes video.
 * All of these files are beside the one that STUB_GPUS names.
 */
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, XID_EVENT = 8, MOST = 8 };

struct gpu { unsigned minor, percent; unsigned long long bytes, errors; int status; unsigned instance; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct events { struct gpu *gpu; unsigned long long types; };
struct event { struct gpu *gpu; unsigned long long type, data; };

static struct gpu gpus[MOST], instances[] = { { .instance = 1 }, { .instance = 2 } };
static unsigned count;

static const char *beside(const char *name) {
    static __thread char path[PATH_MAX];
    char own[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", dirname(strcpy(own, getenv("STUB_GPUS"))), name);
    return path;
}

static void refresh(void) {
    FILE *file = fopen(getenv("STUB_GPUS"), "r");
    struct gpu *it = gpus;
    while (file && it < gpus + MOST &&
           fscanf(file, "%u %u %llu %llu %d", &it->minor, &it->percent, &it->bytes, &it->errors, &it->status) == 5)
        it++;
    count = it - gpus;
    if (file) fclose(file);
}

static int status(struct gpu *gpu) {
    if (gpu->status < 0) fclose(fopen(beside("hung"), "w"));
    while (gpu->status < 0) pause();
    return gpu->status;
}

int nvmlInit_v2(void) { fclose(fopen(beside("open"), "w")); return 0; }
int nvmlShutdown(void) { unlink(beside("open")); return 0; }
int nvmlDeviceGetCount_v2(unsigned *out) { refresh(); *out = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **out) { *out = gpus + index; return 0; }

int nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **out) {
    refresh();
    for (*out = gpus; *out < gpus + count; ++*out)
        if ((*out)->minor == strtoul(uuid + strlen("GPU-"), NULL, 10)) return 0;
    return NOT_FOUND;
}

int nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *now, unsigned *next) {
    *now = *next = access(beside("driver/nvidia-caps"), F_OK) == 0;
    return 0;
}

int nvmlDeviceGetMaxMigDeviceCount(struct gpu *gpu, unsigned *out) { *out = 7; return 0; }
int nvmlDeviceGetGpuInstanceId(struct gpu *gpu, unsigned *out) { *out = gpu->instance; return 0; }
int nvmlDeviceGetComputeInstanceId(struct gpu *gpu, unsigned *out) { *out = 0; return 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(struct gpu *gpu, unsigned slot, struct gpu **out) {
    if (slot >= 2) return NOT_FOUND;
    *out = instances + slot;
    return 0;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *out, unsigned size) {
    snprintf(out, size, gpu->instance ? "MIG-%u" : "GPU-%u", gpu->instance ? gpu->instance : gpu->minor);
    return 0;
}

int nvmlDeviceGetName(struct gpu *gpu, char *out, unsigned size) { snprintf(out, size, "Stub Model %u", gpu->minor); return 0; }
int nvmlDeviceGetMinorNumber(struct gpu *gpu, unsigned *out) { *out = gpu->minor; return 0; }
int nvmlDeviceGetUtilizationRates(struct gpu *gpu, unsigned out[2]) { out[0] = gpu->percent; return status(gpu); }
int nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct memory *out) { out->used = gpu->bytes; return status(gpu); }
int nvmlDeviceGetEncoderUtilization(struct gpu *gpu, unsigned *out, unsigned *period) { return NOT_SUPPORTED; }

int nvmlDeviceGetDecoderUtilization(struct gpu *gpu, unsigned *out, unsigned *period) {
    *out = access(beside("decoding"), F_OK) == 0;
    return 0;
}

int nvmlDeviceGetTotalEccErrors(struct gpu *gpu, int kind, int counter, unsigned long long *out) {
    *out = gpu->errors;
    return status(gpu);
}

int nvmlEventSetCreate(struct events **out) { *out = calloc(1, sizeof **out); return 0; }
int nvmlEventSetFree(struct events *events) { free(events); return 0; }

int nvmlDeviceRegisterEvents(struct gpu *gpu, unsigned long long types, struct events *events) {
    *events = (struct events){ gpu, types };
    return 0;
}

int nvmlEventSetWait_v2(struct events *events, struct event *out, unsigned timeout_ms) {
    char name[16];
    snprintf(name, sizeof name, "xid%u", events->gpu->minor);
    FILE *file = events->types & XID_EVENT ? fopen(beside(name), "r") : NULL;
    if (!file) return usleep(timeout_ms * 1000), TIMEOUT;
    *out = (struct event){ events->gpu, XID_EVENT };
    int is_read = fscanf(file, "%llu", &out->data) == 1;
    fclose(file);
    unlink(beside(name));
    return is_read ? 0 : TIMEOUT;
}
