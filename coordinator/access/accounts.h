// The accounts of the run directory's keys. It follows `shoal keys`, and stores their usage.
#pragma once

#include "coordinator/loop/offload.h"
#include "coordinator/request/account.h"

typedef struct accounts accounts;
typedef ARRAY(account *) account_list;

// `own_key` is the cluster's. Usage is written through the pool, which must stop before
// accounts_close.
shoal_status accounts_open(const char *folder, const char *own_key, struct event_base *loop,
                           offload *pool, accounts **opened);

// Writes the usage once more. Takes NULL.
void accounts_close(accounts *all);

// NULL if the key is unknown or revoked.
account *accounts_find(accounts *all, const char *key);

// That of the cluster's own key.
account *accounts_default(const accounts *all);

// Revoked ones too: their requests may still be open.
const account_list *accounts_list(const accounts *all);
