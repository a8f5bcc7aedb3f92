// Between the engine's terms and the protocol's. Messages are built in an arena.
#pragma once

#include "proto/wire.h"
#include "proto/worker.pb-c.h"
#include "worker/link/link.h"

request request_from_submit(const Worker__Submit *submit, uint64_t epoch);

// False if the message is for the link itself, and not for the team.
bool command_from_message(const Worker__ToTeam *message, link_command *command);

// `limits` is NULL while the team is loading.
Worker__Register *registration_message(wire_arena *arena, const team_identity *team,
                                       const engine_limits *limits);

// Less `leaving` and the ranks' times.
Worker__Heartbeat heartbeat_message(scheduler_load load, tier_counts tiers);

// Leaves out events of any other epoch.
Worker__Outputs *outputs_message(wire_arena *arena, event_list *events, uint64_t epoch);

// It borrows from the news.
Worker__Handover *handover_message(wire_arena *arena, handover_news *news);
