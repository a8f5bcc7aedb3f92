// The IP interface that the `interface` setting picks on this host.
#pragma once

#include "common/status.h"

typedef struct network_interface {
    char name[16];     // "eth1"
    char address[16];  // "10.0.1.2"
    char selector[20]; // what picks it on any host: the name, or the subnet if one was given
} network_interface;

// `wanted` is an interface's name, or an IPv4 subnet such as 10.0.1.0/24. NOT_FOUND lists the
// interfaces that there are.
shoal_status network_find(const char *wanted, network_interface *found);

// How many interfaces are up with an IPv4 address, loopback aside.
int network_count(void);
