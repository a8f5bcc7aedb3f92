// A tensor as a checkpoint's file holds it, whatever the file's format.
#pragma once

#include "common/memory.h"
#include "kernels/blocks.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#define STORED_TYPES(X)                                                                            \
    X(F32, 4)                                                                                      \
    X(BF16, 2)                                                                                     \
    X(F16, 2)                                                                                      \
    X(F8_E4M3, 1)                                                                                  \
    X(F8_E8M0, 1)                                                                                  \
    X(I8, 1)                                                                                       \
    X(U8, 1)                                                                                       \
    X(I32, 4)                                                                                      \
    X(I64, 8)

typedef enum stored_type {
#define STORED_ENUMERATOR(name, bytes) STORED_##name,
    STORED_TYPES(STORED_ENUMERATOR)
#undef STORED_ENUMERATOR
    STORED_OTHER, // a type that no model reads
    STORED_BLOCKS // of ggml, in the tensor's `blocks` format
} stored_type;

// For the types before STORED_OTHER.
const char *stored_type_name(stored_type type);
size_t stored_type_bytes(stored_type type);

// Finds "Q4_K" and the like.
bool block_format_named(const char *name, matrix_format *format);

enum {
    SHAPE_MOST_AXES = 6
};

typedef struct stored_shape {
    int axes;
    int64_t sizes[SHAPE_MOST_AXES];
} stored_shape;

typedef struct shape_text {
    char text[24 * SHAPE_MOST_AXES];
} shape_text;

// Axes of size 1 do not count.
bool shape_equal(const stored_shape *a, const stored_shape *b);
shape_text shape_describe(const stored_shape *shape); // "[4096, 1024]"

typedef struct stored_file stored_file;

// From byte `first` on, the file has pieces in the order [..][inner][outer], and they are read in
// the order [..][outer][inner]. All zero is no change.
typedef struct piece_order {
    uint64_t first, piece_bytes, outer, inner;
} piece_order;

// What is done to each F32 value as it is read.
typedef enum value_change {
    VALUE_KEPT,
    VALUE_LESS_ONE,
    VALUE_LOG_OF_NEGATED,
} value_change;

typedef struct stored_tensor {
    char *name;
    const stored_file *file;
    stored_type type;
    char type_name[16]; // as the header has it
    stored_shape shape;
    uint64_t offset, bytes; // in the file
    matrix_format blocks;
    bool is_widened; // F32 only because GGUF keeps small matrices so
    piece_order order;
    value_change change;
} stored_tensor;

struct stored_file {
    char *path;
    int descriptor;
    uint64_t header_hash;
    json_t *quantisation; // the header's _quantization_metadata, or NULL
    ARRAY(stored_tensor) tensors;
};

typedef ARRAY(stored_file *) file_list;

// Opens the file, and lists no tensor yet.
shoal_status stored_file_open(const char *path, stored_file **opened);
// Takes NULL.
void stored_file_close(stored_file *file);
shoal_status stored_file_read(const stored_file *file, uint64_t offset, size_t bytes, void *to);

// `offset` counts from the tensor's first byte. If values change, they are read whole.
// Any number of threads may read at once.
shoal_status stored_read(const stored_tensor *stored, uint64_t offset, size_t bytes, void *to);

// Of a matrix, the same columns of many rows. The first and the last stripe may be short.
typedef struct stored_stripes {
    uint64_t offset; // of the first byte wanted, in the tensor
    size_t bytes;    // wanted in all
    size_t first_bytes, stripe_bytes, gap_bytes;
} stored_stripes;

// Whether the gaps are so short that reading through them beats a call for each stripe.
bool stored_can_sieve(const stored_tensor *stored, stored_stripes stripes);
// Puts such stripes side by side, straight from the file.
shoal_status stored_sieve(const stored_tensor *stored, stored_stripes stripes, char *to);

// Tells the file system that these bytes are about to be read in small pieces.
void stored_expect(const stored_tensor *stored, uint64_t offset, size_t bytes);
