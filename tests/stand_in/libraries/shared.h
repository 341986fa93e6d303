// What the parts of the stand-in share. `tests/stand_in/__init__.py` says what it is for, and builds it.
//
// A function here declares only the leading parameters that it reads, which the C calling convention allows.
#pragma once

#define _GNU_SOURCE
#include <driver_types.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// What this process has asked of CUDA so far. `counts.py` reads it.
struct Counts {
  long launches, host_waits, collectives, broadcast_bytes, graph_launches, captured_collectives;
  long bytes_to_card, bytes_to_host;
};
extern struct Counts stand_in_counts;

double setting(const char* variable, double otherwise);
void* new_handle(void);

// Appends a line to this process's file of that name, in the folder STAND_IN_LOGS.
void log_line(const char* name, const char* format, ...);

// These return CUDA's error code. The second also opens the current card, as most of CUDA's calls do.
int start_cuda(void);
int use_card(void);

int current_card(void);  // its number on the machine, whatever CUDA_VISIBLE_DEVICES says
size_t card_bytes(void);
bool is_captured(void* stream);

// Whether STAND_IN_FAULT names this kind of fault and the current card, and enough collectives have been made.
bool has_fault(const char* kind);

// Multiplies float32 numbers that have just been uploaded, so that a sum of equal terms reads back right.
void scale_upload(const void* address, size_t count, float factor);

#define TRY(call)              \
  do {                         \
    int error = (call);        \
    if (error) return error;   \
  } while (0)

// Defines a function whose only job is to fill in a handle.
#define GIVES_HANDLE(name)  \
  int name(void** handle) { \
    *handle = new_handle(); \
    return 0;               \
  }

// The same, for a handle that belongs to a card.
#define GIVES_HANDLE_ON_CARD(name) \
  int name(void** handle) {        \
    *handle = new_handle();        \
    return use_card();             \
  }

// Defines a function that writes a value through its last declared parameter, which must be called `out`.
#define ANSWERS(name, value, ...) \
  int name(__VA_ARGS__) {         \
    *out = (value);               \
    return 0;                     \
  }
