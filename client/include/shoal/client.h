// libshoal: calls to a Shoal cluster, in the manner of gRPC. docs/client.md is the manual.
//
//     shoal_channel *channel = shoal_channel_open(NULL);
//     shoal_call *call = shoal_call_new(channel, 60);
//     shoal_generate(call, &request);
//     for (const Shoal__GenerateReply *reply; shoal_generate_read(call, &reply);)
//         fwrite(reply->text.data, 1, reply->text.len, stdout);
//     if (shoal_call_status(call) != SHOAL_OK)
//         fprintf(stderr, "%s\n", shoal_call_message(call));
//     shoal_call_free(call);
//     shoal_channel_close(channel);
//
// Any number of threads may share a channel. One thread at a time uses a call, but any thread may
// cancel it. The requests and replies are the messages of proto/shoal.proto.
#ifndef SHOAL_CLIENT_H
#define SHOAL_CLIENT_H

#include <shoal/shoal.pb-c.h>
#include <shoal/status.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

// The library's release, such as "0.1.0".
SHOAL_API const char *shoal_version(void);

// The way to one cluster: one connection, which carries all of the channel's calls.
typedef struct shoal_channel shoal_channel;

// `run_path` holds the cluster's cluster.json; NULL takes $SHOAL_RUN_DIR, or else the default
// folder. The channel connects at its first call, and again at the first after a connection is
// lost, so it outlives a restart of the cluster. NULL, with errno set, only if the system refuses a
// thread or a descriptor.
SHOAL_API shoal_channel *shoal_channel_open(const char *run_path);

// Cancels the channel's open calls, which must still be freed. Takes NULL.
SHOAL_API void shoal_channel_close(shoal_channel *channel);

// Once a channel has reached a coordinator, a Generate call whose coordinator is lost goes on by
// itself with the next, with no gap and no repeat. This sets how long it waits for one: 60 seconds
// by default, and 0 to end with UNAVAILABLE at once.
SHOAL_API void shoal_channel_set_resume_timeout(shoal_channel *channel, double seconds);

// One use of one method. It owns the replies and the outcome.
typedef struct shoal_call shoal_call;

#define SHOAL_NO_TIMEOUT 0.0

// The call ends with DEADLINE_EXCEEDED if it is still open `timeout_seconds` from now; a negative
// timeout has passed already. Even without one, a call ends with UNAVAILABLE when the coordinator
// cannot be reached, or falls silent for ten seconds, unless it is resumed.
SHOAL_API shoal_call *shoal_call_new(shoal_channel *channel, double timeout_seconds);

// Ends the call with CANCELLED, unless it has ended, and drops the replies not yet read.
SHOAL_API void shoal_call_cancel(shoal_call *call);

// OK while the call is open, and then its outcome.
SHOAL_API shoal_status shoal_call_status(const shoal_call *call);

// The cause of a status other than OK, else empty. It lasts as long as the call.
SHOAL_API const char *shoal_call_message(const shoal_call *call);

// Cancels the call if it is open, and frees it with its replies. Takes NULL.
SHOAL_API void shoal_call_free(shoal_call *call);

// Unary methods wait for the call's outcome. On OK, *reply lasts as long as the call. A call that
// was used before gives FAILED_PRECONDITION.
SHOAL_API shoal_status shoal_tokenize(shoal_call *call, const Shoal__TokenizeRequest *request,
                                      const Shoal__TokenizeReply **reply);
SHOAL_API shoal_status shoal_detokenize(shoal_call *call, const Shoal__DetokenizeRequest *request,
                                        const Shoal__DetokenizeReply **reply);
SHOAL_API shoal_status shoal_list_models(shoal_call *call, const Shoal__ListModelsRequest *request,
                                         const Shoal__ListModelsReply **reply);
SHOAL_API shoal_status shoal_get_status(shoal_call *call, const Shoal__StatusRequest *request,
                                        const Shoal__StatusReply **reply);
SHOAL_API shoal_status shoal_profile(shoal_call *call, const Shoal__ProfileRequest *request,
                                     const Shoal__ProfileReply **reply);

// Starts a stream, without waiting; the request is copied. A failure to start also ends the stream,
// so it is enough to look at the status after the last read.
SHOAL_API shoal_status shoal_generate(shoal_call *call, const Shoal__GenerateRequest *request);

// Waits for the next reply, which lasts until the next read. False once the stream has ended.
SHOAL_API bool shoal_generate_read(shoal_call *call, const Shoal__GenerateReply **reply);

#ifdef __cplusplus
}
#endif
#endif
