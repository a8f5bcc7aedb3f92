// UCX as a carrier: UCP's tagged messages. MPI only passes the addresses around.
//
// Endpoints have no error handling, which would rule out shared memory. A rank that dies ends the
// job, and one that is silent runs into a deadline.
#include "worker/comm/activity.h"
#include "worker/comm/carrier.h"
#include "worker/comm/patience.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

enum {
    MOST_ADDRESS_BYTES = 1 << 16
};

// One for the process, as MPI is, so that any wait moves every set's messages.
static struct {
    ucp_context_h context;
    ucp_worker_h worker;
    int users;
} process;

typedef struct transfer {
    bool pending;
    ucs_status_t status;
    size_t bytes;
} transfer;

typedef struct ucx_link {
    ucp_ep_h endpoint;
    transfer sent, received;
} ucx_link;

typedef struct ucx_carrier {
    carrier base;
    peers *members;
    ucx_link *links; // by peer
} ucx_carrier;

void ucx_progress(void) {
    while (process.worker && ucp_worker_progress(process.worker))
        continue;
}

static ucp_tag_t tag_of(const ucx_carrier *self, int sender) {
    return (ucp_tag_t)self->members->stride << 32 |
           (ucp_tag_t)peers_job_rank(self->members, sender);
}

static void on_sent(void *request, ucs_status_t status, void *sent) {
    *(transfer *)sent = (transfer){.status = status};
    ucp_request_free(request);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *message,
                        void *received) {
    *(transfer *)received = (transfer){false, status, status == UCS_OK ? message->length : 0};
    ucp_request_free(request);
}

static void send_message(carrier *base, int to, parcel message) {
    ucx_carrier *self = (ucx_carrier *)base;
    ucx_link *link = &self->links[to];
    ucp_request_param_t options = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
        .cb.send = on_sent,
        .user_data = &link->sent,
    };
    link->sent.pending = true;
    ucs_status_ptr_t request = ucp_tag_send_nbx(link->endpoint, message.data, message.bytes,
                                                tag_of(self, self->members->rank), &options);
    if (!UCS_PTR_IS_PTR(request))
        link->sent = (transfer){.status = UCS_PTR_STATUS(request)};
}

static void receive_message(carrier *base, int from, parcel room) {
    ucx_carrier *self = (ucx_carrier *)base;
    transfer *received = &self->links[from].received;
    // Only the callback is sure to give the size, so it is asked for even if the message is here.
    ucp_request_param_t options = {
        .op_attr_mask =
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.recv = on_received,
        .user_data = received,
    };
    received->pending = true;
    ucs_status_ptr_t request = ucp_tag_recv_nbx(process.worker, room.data, room.bytes,
                                                tag_of(self, from), UINT64_MAX, &options);
    if (UCS_PTR_IS_ERR(request))
        *received = (transfer){.status = UCS_PTR_STATUS(request)};
}

static shoal_status wait_for_messages(carrier *base, double spin_seconds, const char *what) {
    ucx_carrier *self = (ucx_carrier *)base;
    const peers *members = self->members;
    activity_await(what);
    patience wait = patience_for(members->timeout, spin_seconds);
    for (int peer = 0; peer < members->count;) {
        const ucx_link *link = &self->links[peer];
        ucs_status_t status = link->sent.status ? link->sent.status : link->received.status;
        if (status != UCS_OK)
            return FAIL(SHOAL_UNAVAILABLE, "UCX failed with rank %d in %s: %s",
                        peers_job_rank(members, peer), what, ucs_status_string(status));
        if (!link->sent.pending && !link->received.pending)
            peer++;
        else if (!ucp_worker_progress(process.worker) && !patience_pause(&wait))
            return FAIL(SHOAL_DEADLINE_EXCEEDED, "waited %g s for rank %d in %s over UCX",
                        members->timeout, peers_job_rank(members, peer), what);
    }
    activity_await(NULL);
    return SHOAL_OK;
}

static size_t arrived_bytes(carrier *base, int from) {
    return ((ucx_carrier *)base)->links[from].received.bytes;
}

// Closing an endpoint needs its peer, which may be gone; destroying the worker does not. The links
// of a failed set are left to the callbacks that may still come.
static void close_carrier(carrier *base) {
    ucx_carrier *self = (ucx_carrier *)base;
    bool pending = false;
    for (int peer = 0; peer < self->members->count; peer++)
        pending |= self->links[peer].sent.pending || self->links[peer].received.pending;
    if (!pending && --process.users == 0) {
        if (process.worker)
            ucp_worker_destroy(process.worker);
        if (process.context)
            ucp_cleanup(process.context);
        process.worker = NULL;
        process.context = NULL;
    }
    if (!pending)
        free(self->links);
    free(self);
}

static shoal_status checked(ucs_status_t status, const char *what) {
    if (status == UCS_OK)
        return SHOAL_OK;
    return FAIL(SHOAL_UNAVAILABLE,
                "UCX cannot %s: %s; look at --interface and the UCX_* variables, or choose another "
                "--transport",
                what, ucs_status_string(status));
}

static shoal_status start_worker(void) {
    // Over TCP, a message longer than a few segments costs two more round trips. With UCX's own
    // 8 KiB that is most of a decode step's, at twice MPI's time. Much longer segments cost a copy.
    if (!getenv("UCX_TCP_TX_SEG_SIZE") && !getenv("UCX_TCP_RX_SEG_SIZE")) {
        setenv("UCX_TCP_TX_SEG_SIZE", "96k", 0);
        setenv("UCX_TCP_RX_SEG_SIZE", "96k", 0);
    }
    ucp_config_t *config;
    TRY(checked(ucp_config_read(NULL, NULL, &config), "read its settings"));
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucs_status_t status = ucp_init(&features, config, &process.context);
    ucp_config_release(config);
    TRY(checked(status, "start"));
    ucp_worker_params_t threads = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SINGLE};
    return checked(ucp_worker_create(process.context, &threads, &process.worker), "start");
}

// A rank whose UCX has not started sends an empty address, so that nobody waits for it.
static shoal_status trade_addresses(peers *members, shoal_status started, char *addresses) {
    ucp_address_t *own = NULL;
    size_t bytes = 0;
    if (started == SHOAL_OK)
        started = checked(ucp_worker_get_address(process.worker, &own, &bytes), "give its address");
    for (int peer = 0; peer < members->count; peer++) {
        if (peer == members->rank)
            continue;
        peers_receive(members, peer, addresses + (size_t)peer * MOST_ADDRESS_BYTES,
                      MOST_ADDRESS_BYTES);
        peers_send(members, peer, own, bytes);
    }
    TRY(peers_wait(members, BRIEF_SPIN, "UCX's start"));
    if (own)
        ucp_worker_release_address(process.worker, own);
    return started;
}

static shoal_status connect_peer(ucx_carrier *self, int peer, const char *address) {
    int job_rank = peers_job_rank(self->members, peer);
    if (!self->members->arrived_bytes[peer])
        return FAIL(SHOAL_UNAVAILABLE, "UCX cannot start on rank %d", job_rank);
    ucp_ep_params_t remote = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (const ucp_address_t *)address};
    char what[32];
    snprintf(what, sizeof what, "reach rank %d", job_rank);
    return checked(ucp_ep_create(process.worker, &remote, &self->links[peer].endpoint), what);
}

static bool has_cuda_support(void) {
    ucp_context_attr_t offered = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    return ucp_context_query(process.context, &offered) == UCS_OK &&
           offered.memory_types >> UCS_MEMORY_TYPE_CUDA & 1;
}

shoal_status ucx_carrier_open(peers *members, carrier **opened) {
    ucx_carrier *self = NEW(ucx_carrier, 1);
    *self = (ucx_carrier){
        {send_message, receive_message, wait_for_messages, arrived_bytes, close_carrier, false},
        members,
        NEW(ucx_link, (size_t)members->count)};
    *opened = &self->base;
    process.users++;
    char *addresses = memory_zeroed((size_t)members->count, MOST_ADDRESS_BYTES);
    shoal_status status =
        trade_addresses(members, process.worker ? SHOAL_OK : start_worker(), addresses);
    for (int peer = 0; peer < members->count && status == SHOAL_OK; peer++)
        if (peer != members->rank)
            status = connect_peer(self, peer, addresses + (size_t)peer * MOST_ADDRESS_BYTES);
    if (status != SHOAL_DEADLINE_EXCEEDED) // or a late address would land in freed memory
        free(addresses);
    self->base.reaches_gpu_memory = status == SHOAL_OK && has_cuda_support();
    return status;
}
