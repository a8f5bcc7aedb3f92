// Open MPI unloads its parts before leaks are looked for, which would leave theirs without a name
// for .ci/leaks.supp to match.
#include <dlfcn.h>

__attribute__((visibility("default"))) int dlclose(void *handle) {
    (void)handle;
    return 0;
}
