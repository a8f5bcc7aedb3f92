#include "worker/comm/ucx_worker.h"

#include <stdbool.h>
#include <stdlib.h>

shoal_status ucx_checked(ucs_status_t status, const char *what) {
    if (status == UCS_OK)
        return SHOAL_OK;
    return FAIL(SHOAL_UNAVAILABLE,
                "UCX cannot %s: %s; look at --interface, --transport and the UCX_* variables", what,
                ucs_status_string(status));
}

shoal_status ucx_worker_open(ucx_purpose purpose, ucx_worker *self) {
    // Over TCP, a message longer than a few segments costs two more round trips. With UCX's own
    // 8 KiB that is most of a decode step's, at twice MPI's time. Much longer segments cost a copy.
    if (!getenv("UCX_TCP_TX_SEG_SIZE") && !getenv("UCX_TCP_RX_SEG_SIZE")) {
        setenv("UCX_TCP_TX_SEG_SIZE", "96k", 0);
        setenv("UCX_TCP_RX_SEG_SIZE", "96k", 0);
    }
    // TCP imitates remote writes with two more round trips. From 1.16 on, UCX would choose them for
    // messages of 16 KiB, at four times MPI's time.
    setenv("UCX_TCP_PUT_ENABLE", "n", 0);
    bool is_inner = purpose == UCX_WITHIN_GROUP;
    // Or connecting to a host that is gone would hold up all else for minutes.
    if (!is_inner)
        setenv("UCX_TCP_CONN_NB", "y", 0);
    ucp_config_t *config;
    TRY(ucx_checked(ucp_config_read(NULL, NULL, &config), "read its settings"));
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features =
                               is_inner ? UCP_FEATURE_TAG : UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
    ucs_status_t status = ucp_init(&wanted, config, &self->context);
    ucp_config_release(config);
    TRY(ucx_checked(status, "start"));
    ucp_worker_params_t threads = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = is_inner ? UCS_THREAD_MODE_SINGLE
                                                           : UCS_THREAD_MODE_SERIALIZED};
    return ucx_checked(ucp_worker_create(self->context, &threads, &self->worker), "start");
}

void ucx_worker_close(ucx_worker *self) {
    if (self->worker)
        ucp_worker_destroy(self->worker);
    if (self->context)
        ucp_cleanup(self->context);
    *self = (ucx_worker){0};
}
