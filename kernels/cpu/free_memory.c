#include "cpu/free_memory.h"

#include "common/numbers.h"

#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct cgroup_files {
    const char *marker; // comes before the group's path in /proc/self/cgroup
    const char *mount, *limit, *usage;
    const char *active_cache, *inactive_cache; // lines of memory.stat
} cgroup_files;

static const cgroup_files versions[] = {
    {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_active_file ", "total_inactive_file "},
};

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

// The number after `label` at the start of a line.
static size_t read_number(const char *folder, const char *name, const char *label,
                          size_t otherwise) {
    FILE *file = open_in(folder, name);
    if (!file)
        return otherwise;
    size_t number = otherwise, skip = strlen(label);
    for (char line[256], *end; fgets(line, sizeof line, file);) {
        if (strncmp(line, label, skip) != 0)
            continue;
        size_t value = strtoull(line + skip, &end, 10);
        if (end != line + skip)
            number = value;
        break;
    }
    fclose(file);
    return number;
}

static size_t group_room(const cgroup_files *files, const char *folder) {
    size_t limit = read_number(folder, files->limit, "", SIZE_MAX);
    if (limit == SIZE_MAX)
        return limit;
    size_t used = read_number(folder, files->usage, "", 0);
    size_t cached = read_number(folder, "memory.stat", files->active_cache, 0) +
                    read_number(folder, "memory.stat", files->inactive_cache, 0);
    used -= MIN(used, cached);
    return limit - MIN(limit, used);
}

// A container may see its own group at the mount, with the folders that `path` names missing.
static size_t least_room(const cgroup_files *files, const char *root, const char *path) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s%.*s", root, files->mount, (int)strcspn(path, "\n"), path);
    size_t least = SIZE_MAX, mount_length = strlen(root) + strlen(files->mount);
    while (strlen(folder) >= mount_length) {
        size_t room = group_room(files, folder);
        least = MIN(least, room);
        *strrchr(folder, '/') = '\0';
    }
    return least;
}

size_t host_free_bytes(const char *root) {
    size_t unused = (size_t)sysconf(_SC_AVPHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    size_t least = 1024 * read_number(root, "proc/meminfo", "MemAvailable:", unused / 1024);
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups)
        return least;
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        for (const cgroup_files *files = versions; files < versions + COUNT_OF(versions); files++) {
            const char *found = strstr(line, files->marker);
            size_t room = found ? least_room(files, root, found + strlen(files->marker)) : SIZE_MAX;
            least = MIN(least, room);
        }
    }
    fclose(groups);
    return least;
}
