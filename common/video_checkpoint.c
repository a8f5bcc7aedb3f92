#include "common/video_checkpoint.h"

#include "common/path.h"

#include <string.h>
#include <strings.h>
#include <sys/stat.h>

bool is_video_checkpoint(const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0)
        return false;
    if (S_ISDIR(facts.st_mode))
        return path_holds(path, "transformer") || path_holds(path, "FL2VA/transformer");
    const char *suffix = strrchr(path, '.');
    return suffix && strcasecmp(suffix, ".safetensors") == 0;
}
