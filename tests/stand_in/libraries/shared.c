// Settings, logs, injected faults and error texts.
#include "shared.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <unistd.h>

struct Counts stand_in_counts;

double setting(const char* variable, double otherwise) {
  const char* text = getenv(variable);
  return text ? atof(text) : otherwise;
}

void* new_handle(void) {
  static long latest = 0x1000;
  return (void*)__sync_add_and_fetch(&latest, 16);
}

void log_line(const char* name, const char* format, ...) {
  const char* folder = getenv("STAND_IN_LOGS");
  if (!folder) return;
  char path[4096];
  snprintf(path, sizeof path, "%s/%s.%d", folder, name, getpid());
  FILE* file = fopen(path, "a");
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file, format, arguments);
  va_end(arguments);
  fputc('\n', file);
  fclose(file);
}

// STAND_IN_FAULT is "KIND CARD COLLECTIVES". The fault lasts once it has begun, as CUDA's own do.
static struct {
  char kind[16];
  int card;
  long collectives;
  bool has_begun;
} fault;

__attribute__((constructor)) static void read_fault(void) {
  const char* text = getenv("STAND_IN_FAULT");
  if (text) sscanf(text, "%15s %d %ld", fault.kind, &fault.card, &fault.collectives);
}

bool has_fault(const char* kind) {
  if (!fault.kind[0] || strcmp(kind, fault.kind)) return false;
  return fault.has_begun |= current_card() == fault.card && stand_in_counts.collectives >= fault.collectives;
}

const char* cudaGetErrorString(int error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorDevicesUnavailable: return "CUDA-capable device(s) is/are busy or unavailable";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "an error of the stand-in";
  }
}
const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }
const char* cudnnGetErrorString(void) { return "an error of the stand-in"; }
const char* ncclGetErrorString(void) { return "an error of the stand-in"; }
const char* ncclGetLastError(void) { return ""; }

static int succeed(void) { return 0; }

// Torch finds the driver's functions by name. One that is not defined here just succeeds.
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long flags,
                                     int* status) {
  Dl_info own;
  dladdr(succeed, &own);
  *function = dlsym(dlopen(own.dli_fname, RTLD_NOW), name) ?: succeed;
  if (status) *status = 0;
  return 0;
}
int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags, int* status) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, flags, status);
}
int cuGetExportTable(void) { return cudaErrorNotSupported; }
