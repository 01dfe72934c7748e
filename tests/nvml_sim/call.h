/* What every simulated function starts and ends with: handles, faults, latency and the log. */
#pragma once
#include "state.h"

enum kind { NO_HANDLE = 0, GPU = 1, MIG_DEVICE = 2, GI = 4, CI = 8 };
enum effect { READS, MUTATES };

struct call {
    const char *name;
    enum effect effect;
    int gpu_index;
    struct gpu *gpu; /* what the handle leads to */
    struct gi *gi;
    struct ci *ci;
    int result;
    char detail[48]; /* for the log */
};

extern _Atomic int initialisations;

handle handle_of(enum kind kind, int gpu_index, int serial);

/* Takes the state's lock. False if the call is already decided, by a fault or a bad handle. */
bool begin(struct call *call, handle target, int accepted_kinds);
/* Logs the call and releases the lock. */
int finish(struct call *call, int result);

#define BEGIN(function, call_effect, target, accepted_kinds)         \
    if (!initialisations) return UNINITIALIZED;                      \
    struct call call = {.name = function, .effect = call_effect};    \
    if (!begin(&call, target, accepted_kinds)) return finish(&call, call.result)

#define END(result) return finish(&call, result)

#define EACH(item, array) \
    for (__typeof__(&(array)[0]) item = (array); item < (array) + sizeof(array) / sizeof *item; item++)

static inline unsigned gi_id(const struct gpu *gpu, const struct gi *gi) { return gi - gpu->gis + 1; }
static inline bool has_mig(const struct gpu *gpu) { return gpu->profiles[0].slices; }
