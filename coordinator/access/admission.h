// Lets a front end's generations in, if their key's limits and the cluster's queue allow it.
#pragma once

#include "coordinator/access/accounts.h"
#include "coordinator/routing/service.h"

// The hint for a refusal whose end cannot be foreseen.
enum {
    USUAL_RETRY_SECONDS = 1
};

// As router_admit, and charges `payer`. With RESOURCE_EXHAUSTED or UNAVAILABLE, *retry_seconds says
// when to try again.
shoal_status admit_generations(const service *shared, account *payer, generation *const *runs,
                               size_t count, router_callback on_news, int *retry_seconds);

// For a request that is only to be checked: whether each fits the context. Any thread may call it.
shoal_status check_generations(const service *shared, const generation_array *runs);
