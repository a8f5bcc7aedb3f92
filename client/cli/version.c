#include "client/cli/version.h"

#include "client/cli/process.h"
#include "commit.h"

#include <event2/event.h>
#include <jansson.h>
#include <protobuf-c/protobuf-c.h>
#include <sodium.h>
#include <stdio.h>
#include <zmq.h>

void version_print(void) {
    int major, minor, patch;
    zmq_version(&major, &minor, &patch);
    printf("shoal %s (commit %s)\n", SHOAL_VERSION, SHOAL_COMMIT);
    printf("ZeroMQ %d.%d.%d\nlibsodium %s\nprotobuf-c %s\nlibevent %s\njansson %s\n", major, minor,
           patch, sodium_version_string(), protobuf_c_version(), event_get_version(),
           jansson_version_str());
    fflush(stdout);
    // Only the worker links MPI and CUDA.
    process_become("shoal-worker", (const char *[]){"libraries", NULL}, &settings_defaults,
                   FOR_WORKER);
    printf("%s\n", status_message());
}
