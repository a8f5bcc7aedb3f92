#include "worker/weights/stored.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    // A page: the disk gives such gaps in any case.
    SIEVED_GAP_BYTES = 4096,
};

static const struct {
    const char *name;
    size_t bytes;
} types[] = {
#define TYPE_ROW(name, bytes) {#name, bytes},
    STORED_TYPES(TYPE_ROW)
#undef TYPE_ROW
};

const char *stored_type_name(stored_type type) {
    return types[type].name;
}

size_t stored_type_bytes(stored_type type) {
    return types[type].bytes;
}

bool block_format_named(const char *name, matrix_format *format) {
    for (int i = MATRIX_Q2_0; i < MATRIX_FORMAT_COUNT; i++) {
        if (strcmp(name, format_name((matrix_format)i)) == 0) {
            *format = (matrix_format)i;
            return true;
        }
    }
    return false;
}

static stored_shape squeezed(const stored_shape *shape) {
    stored_shape rest = {0};
    for (int axis = 0; axis < shape->axes; axis++)
        if (shape->sizes[axis] != 1)
            rest.sizes[rest.axes++] = shape->sizes[axis];
    return rest;
}

bool shape_equal(const stored_shape *a, const stored_shape *b) {
    stored_shape left = squeezed(a), right = squeezed(b);
    return left.axes == right.axes && memcmp(left.sizes, right.sizes, sizeof left.sizes) == 0;
}

shape_text shape_describe(const stored_shape *shape) {
    shape_text out = {"["};
    size_t used = 1;
    for (int axis = 0; axis < shape->axes; axis++)
        used += snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64, axis ? ", " : "",
                         shape->sizes[axis]);
    out.text[used] = ']';
    return out;
}

// Fills `pieces`, none of them empty, and uses their list up.
static shoal_status read_pieces(const stored_file *file, uint64_t offset, struct iovec *pieces,
                                int count) {
    while (count) {
        ssize_t got = preadv(file->descriptor, pieces, count, (off_t)offset);
        if (got == 0)
            return FAIL(SHOAL_DATA_LOSS, "%s was truncated while it was being read", file->path);
        if (got < 0 && errno != EINTR)
            return FAIL(SHOAL_DATA_LOSS, "cannot read %s: %s", file->path, strerror(errno));
        size_t filled = got > 0 ? got : 0;
        offset += filled;
        for (; count && filled >= pieces->iov_len; count--)
            filled -= pieces++->iov_len;
        if (count)
            *pieces = (struct iovec){(char *)pieces->iov_base + filled, pieces->iov_len - filled};
    }
    return SHOAL_OK;
}

shoal_status stored_file_read(const stored_file *file, uint64_t offset, size_t bytes, void *to) {
    return read_pieces(file, offset, &(struct iovec){to, bytes}, bytes > 0);
}

// Where the file has the tensor's byte, and how many from there on are in order.
static uint64_t place_in_file(piece_order order, uint64_t offset, uint64_t *run) {
    if (!order.piece_bytes || offset < order.first) {
        *run = order.piece_bytes ? order.first - offset : UINT64_MAX;
        return offset;
    }
    uint64_t piece = (offset - order.first) / order.piece_bytes;
    uint64_t within = (offset - order.first) % order.piece_bytes;
    uint64_t own = piece % (order.outer * order.inner);
    *run = order.piece_bytes - within;
    piece += own % order.inner * order.outer + own / order.inner - own;
    return order.first + piece * order.piece_bytes + within;
}

shoal_status stored_read(const stored_tensor *stored, uint64_t offset, size_t bytes, void *to) {
    for (uint64_t done = 0, run; done < bytes; done += run) {
        uint64_t place = place_in_file(stored->order, offset + done, &run);
        run = MIN(run, bytes - done);
        TRY(stored_file_read(stored->file, stored->offset + place, run, (char *)to + done));
    }
    for (size_t at = 0; stored->change != VALUE_KEPT && at < bytes; at += sizeof(float)) {
        float value;
        memcpy(&value, (char *)to + at, sizeof value);
        value = stored->change == VALUE_LESS_ONE ? value - 1 : logf(-value);
        memcpy((char *)to + at, &value, sizeof value);
    }
    return SHOAL_OK;
}

bool stored_can_sieve(const stored_tensor *stored, stored_stripes stripes) {
    return stripes.gap_bytes <= SIEVED_GAP_BYTES && !stored->order.piece_bytes &&
           stored->change == VALUE_KEPT;
}

// The calls are long and in order, so the system reads ahead by itself. stored_expect would make it
// cache single pages, which take twice the time to read.
shoal_status stored_sieve(const stored_tensor *stored, stored_stripes stripes, char *to) {
    char gap[SIEVED_GAP_BYTES];
    struct iovec pieces[UIO_MAXIOV];
    uint64_t offset = stored->offset + stripes.offset;
    for (size_t done = 0; done < stripes.bytes;) {
        uint64_t start = offset;
        int count = 0;
        while (done < stripes.bytes && count + 2 <= UIO_MAXIOV) {
            size_t bytes = done ? stripes.stripe_bytes : stripes.first_bytes;
            bytes = MIN(bytes, stripes.bytes - done);
            pieces[count++] = (struct iovec){to + done, bytes};
            done += bytes;
            offset += bytes + stripes.gap_bytes;
            if (done < stripes.bytes)
                pieces[count++] = (struct iovec){gap, stripes.gap_bytes};
        }
        TRY(read_pieces(stored->file, start, pieces, count));
    }
    return SHOAL_OK;
}

void stored_expect(const stored_tensor *stored, uint64_t offset, size_t bytes) {
    posix_fadvise(stored->file->descriptor, stored->offset + offset, bytes, POSIX_FADV_WILLNEED);
}

shoal_status stored_file_open(const char *path, stored_file **opened) {
    // Without O_NONBLOCK, a named pipe would wait here for a writer.
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0 && errno == ENOENT) {
        struct stat link;
        return FAIL(SHOAL_NOT_FOUND, "%s is missing%s", path,
                    lstat(path, &link) == 0 ? " (it is a link to nothing)" : "");
    }
    if (descriptor < 0)
        return FAIL(SHOAL_FAILED_PRECONDITION, "cannot open %s: %s", path, strerror(errno));
    fcntl(descriptor, F_SETFL, 0);
    stored_file *file = NEW(stored_file, 1);
    file->path = memory_format("%s", path);
    file->descriptor = descriptor;
    *opened = file;
    return SHOAL_OK;
}

void stored_file_close(stored_file *file) {
    if (!file)
        return;
    for (size_t i = 0; i < file->tensors.count; i++)
        free(file->tensors.items[i].name);
    free(file->tensors.items);
    json_decref(file->quantisation);
    close(file->descriptor);
    free(file->path);
    free(file);
}
