#include "common/json_file.h"

#include "common/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

shoal_status json_path_read(const char *path, json_t **object) {
    FILE *file = fopen(path, "rbe");
    if (!file) {
        shoal_status code = errno == ENOENT ? SHOAL_NOT_FOUND : SHOAL_FAILED_PRECONDITION;
        return FAIL(code, "cannot open %s: %s", path, strerror(errno));
    }
    // A pipe cannot be rewound, but no JSON begins with the mark's first byte.
    int first = getc(file);
    if (first != 0xef || getc(file) != 0xbb || getc(file) != 0xbf)
        ungetc(first, file);
    json_error_t error;
    json_t *root = json_loadf(file, JSON_ALLOW_NUL, &error);
    fclose(file);
    if (!root)
        return FAIL(SHOAL_INVALID_ARGUMENT, "%s, line %d: %s", path, error.line, error.text);
    if (!json_is_object(root)) {
        json_decref(root);
        return FAIL(SHOAL_INVALID_ARGUMENT, "%s does not hold a JSON object", path);
    }
    *object = root;
    return SHOAL_OK;
}

shoal_status json_file_read(const char *folder, const char *name, json_t **object) {
    char *path = memory_format("%s/%s", folder, name);
    shoal_status status = json_path_read(path, object);
    free(path);
    return status;
}

shoal_status json_file_write(const char *folder, const char *name, json_t *object) {
    char *draft = memory_format("%s.new", name);
    char *text = json_dumps(object, JSON_INDENT(2));
    int parent = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int file = -1;
    if (parent >= 0) {
        unlinkat(parent, draft, 0);
        file = openat(parent, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    }
    bool written = file >= 0 && text && dprintf(file, "%s\n", text) > 0 && fsync(file) == 0 &&
                   renameat(parent, draft, parent, name) == 0;
    int error = errno;
    if (written)
        fsync(parent); // or a power cut could undo the rename
    else if (file >= 0)
        unlinkat(parent, draft, 0);
    if (file >= 0)
        close(file);
    if (parent >= 0)
        close(parent);
    free(text);
    free(draft);
    json_decref(object);
    if (!written)
        return FAIL(SHOAL_FAILED_PRECONDITION, "cannot write %s/%s: %s", folder, name,
                    strerror(error));
    return SHOAL_OK;
}

json_t *json_of_text(const char *text) {
    json_t *string = json_string(text);
    if (string)
        return string;
    char *ascii = memory_format("%s", text);
    for (char *at = ascii; *at; at++)
        if ((unsigned char)*at >= 0x80)
            *at = '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}

void json_print(json_t *value) {
    json_dumpf(value, stdout, JSON_REAL_PRECISION(9));
    putchar('\n');
    json_decref(value);
}
