// Tries a transport as serving uses it, on the device's memory, and checks what arrives.
#pragma once

#include "worker/doctor/findings.h"

// Every rank of the job calls it. False, on all of them, if it failed on any: messages may then be
// stuck, and no other transport can be tried.
bool trial_of_transport(const world *job, transport_kind kind, device *dev, double timeout,
                        transport_figures *figures);
