#include "common/path.h"

#include "common/memory.h"

#include <stdlib.h>
#include <unistd.h>

bool path_holds(const char *folder, const char *name) {
    char *path = memory_format("%s/%s", folder, name);
    bool found = access(path, F_OK) == 0;
    free(path);
    return found;
}

char *path_absolute(const char *path) {
    char *here = *path == '/' ? NULL : getcwd(NULL, 0);
    char *whole = memory_format("%s%s%s", here ? here : "", here ? "/" : "", path);
    free(here);
    return whole;
}
