#include "common/network.h"

#include "common/memory.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct choice {
    char text[64];
    bool is_subnet;
    uint32_t base, mask; // in network byte order
} choice;

static shoal_status parse_choice(const char *wanted, choice *parsed) {
    char rest, base[INET_ADDRSTRLEN], bits[3];
    if (sscanf(wanted, " %63s %c", parsed->text, &rest) != 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "--interface takes one name or subnet, not '%s'",
                    wanted);
    parsed->is_subnet = strchr(parsed->text, '/') != NULL;
    if (!parsed->is_subnet)
        return SHOAL_OK;
    bool is_split = sscanf(parsed->text, "%15[0-9.]/%2[0-9]%c", base, bits, &rest) == 2;
    long length = is_split ? strtol(bits, NULL, 10) : 0;
    if (length < 1 || length > 32 || inet_pton(AF_INET, base, &parsed->base) != 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "--interface %s is not a subnet like 10.0.1.0/24",
                    parsed->text);
    parsed->mask = htonl(UINT32_MAX << (32 - length));
    return SHOAL_OK;
}

static bool is_usable(const struct ifaddrs *entry) {
    return entry->ifa_addr && entry->ifa_addr->sa_family == AF_INET && (entry->ifa_flags & IFF_UP);
}

int network_count(void) {
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return 0;
    int count = 0;
    for (const struct ifaddrs *at = all; at; at = at->ifa_next)
        count += is_usable(at) && !(at->ifa_flags & IFF_LOOPBACK);
    freeifaddrs(all);
    return count;
}

shoal_status network_find(const char *wanted, network_interface *found) {
    choice asked = {0};
    TRY(parse_choice(wanted, &asked));
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return FAIL(SHOAL_INTERNAL, "cannot list the interfaces: %s", strerror(errno));
    bool matches = false;
    byte_array others = {0};
    for (const struct ifaddrs *at = all; at && !matches; at = at->ifa_next) {
        if (!is_usable(at))
            continue;
        struct in_addr address = ((const struct sockaddr_in *)at->ifa_addr)->sin_addr;
        inet_ntop(AF_INET, &address, found->address, sizeof found->address);
        snprintf(found->name, sizeof found->name, "%s", at->ifa_name);
        snprintf(found->selector, sizeof found->selector, "%.19s",
                 asked.is_subnet ? asked.text : found->name);
        matches = asked.is_subnet ? ((address.s_addr ^ asked.base) & asked.mask) == 0
                                  : strcasecmp(at->ifa_name, asked.text) == 0;
        char entry[48];
        snprintf(entry, sizeof entry, "%s%s (%s)", others.count ? ", " : "", found->name,
                 found->address);
        bytes_append_text(&others, entry);
    }
    freeifaddrs(all);
    if (!matches)
        status_set_message("--interface %s matches none of this host's: %s", asked.text,
                           others.count ? others.items : "none is up");
    free(others.items);
    return matches ? SHOAL_OK : SHOAL_NOT_FOUND;
}
