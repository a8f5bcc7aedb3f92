#include "client/cli/launch.h"

#include "client/cli/process.h"
#include "common/numbers.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/random.h>
#include <unistd.h>

// In the order of the `launcher` setting's choices.
enum {
    LAUNCHER_MPIRUN,
    LAUNCHER_SRUN
};

// mpirun takes its options with one dash or two. `names` is "|first|second|".
static bool is_option(const char *word, const char *names) {
    const char *name = word + strspn(word, "-");
    char *wanted = memory_format("|%.*s|", (int)strcspn(name, "="), name);
    bool found = name != word && strstr(names, wanted);
    free(wanted);
    return found;
}

static bool user_gave(const launch_plan *plan, const char *names) {
    for (size_t index = 0; index < plan->arguments.count; index++)
        if (is_option(plan->arguments.items[index], names))
            return true;
    return false;
}

static bool user_places_ranks(const launch_plan *plan) {
    return user_gave(plan, "|H|host|default-hostfile|rf|rankfile|w|nodelist|N|nodes|");
}

static bool has_other_hosts(const launch_plan *plan) {
    if (plan->hosts.count == 1 && strcasecmp(plan->hosts.items[0].name, "localhost") == 0)
        return false;
    return plan->hosts.count || user_places_ranks(plan);
}

static shoal_status read_arguments(launch_plan *plan) {
    const settings *values = plan->values;
    for (int index = 0; index < values->tail_count; index++) {
        const char *word = values->tail[index], *sign = strchr(word, '=');
        if (!is_option(word, "|hostfile|machinefile|"))
            words_append(&plan->arguments, word, NULL);
        else if (sign || index + 1 < values->tail_count)
            TRY(host_list_read(sign ? sign + 1 : values->tail[++index], &plan->hosts));
        else
            return FAIL(SHOAL_INVALID_ARGUMENT, "%s needs a file", word);
    }
    if (user_gave(plan, values->launcher == LAUNCHER_SRUN ? "|n|ntasks|" : "|np|n|c|"))
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "give the number of ranks as --ranks, not to the launcher");
    if (plan->hosts.count && user_places_ranks(plan))
        return FAIL(SHOAL_INVALID_ARGUMENT, "name the hosts in a hostfile or by flag, not both");
    return SHOAL_OK;
}

int launch_ranks_asked(const settings *values) {
    if (values->ranks || (!values->tp && !values->dp && values->pp == 1))
        return (int)values->ranks;
    return (int)(MAX(values->tp, 1) * MAX(values->dp, 1) * values->pp);
}

shoal_status launch_plan_make(const settings *values, launch_plan *plan) {
    *plan = (launch_plan){.values = values, .ranks = launch_ranks_asked(values)};
    if (values->prefill_groups && values->given[SETTING_role])
        return FAIL(SHOAL_INVALID_ARGUMENT, "give --prefill-groups or --role, not both");
    if (values->prefill_groups >= values->groups)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "--prefill-groups %d leaves none of --groups %d to decode",
                    (int)values->prefill_groups, (int)values->groups);
    if (values->renew) // the arguments are sbatch's, and the jobs make their own plans
        return SHOAL_OK;
    TRY(read_arguments(plan));
    if (!plan->hosts.count && !user_places_ranks(plan))
        TRY(host_list_of_job(&plan->hosts));
    if (values->launcher == LAUNCHER_SRUN && !getenv("SLURM_JOB_ID"))
        return FAIL(SHOAL_FAILED_PRECONDITION,
                    "--launcher srun works inside a Slurm job; --slurm submits one");
    if (values->interface)
        TRY(network_find(values->interface, &plan->interface));
    if (!plan->ranks)
        plan->ranks = group_sites_most_ranks(&plan->hosts, (int)values->groups);
    plan->sites = NEW(group_site, values->groups);
    bool fits = group_sites_deal(&plan->hosts, (int)values->groups, plan->ranks, plan->sites);
    if (!fits && plan->hosts.count && plan->hosts.items[0].slots)
        log_warning("some host gets more ranks than it has slots; --ranks %d would fit best",
                    group_sites_most_ranks(&plan->hosts, (int)values->groups));
    unsigned draw = (unsigned)getpid();
    if (getentropy(&draw, sizeof draw) != 0)
        log_debug("no random bytes: naming the groups by this process");
    const char *job = getenv("SLURM_JOB_ID");
    snprintf(plan->mark, sizeof plan->mark, "%s%.20s%s%06x.", job ? "job" : "", job ? job : "",
             job ? "." : "", draw & 0xffffff);
    return SHOAL_OK;
}

void launch_plan_free(launch_plan *plan) {
    free(plan->hosts.items);
    free(plan->sites);
    string_array_free(&plan->arguments);
}

static shoal_status append_program(string_array *words, const char *program) {
    char *path;
    TRY(process_find_beside(program, &path));
    ARRAY_PUSH(words, path);
    return SHOAL_OK;
}

shoal_status launch_coordinator(const launch_plan *plan, child *started) {
    const settings *values = plan->values;
    string_array words = {0};
    TRY(append_program(&words, "shoal-coordinator"));
    settings_forward(values, FOR_COORDINATOR, &words);
    bool is_remote = values->renew || has_other_hosts(plan);
    if (is_remote && !values->interface && !values->given[SETTING_worker_rpc])
        words_append(&words, "--worker-rpc=tcp://*:0", NULL);
    // A job watches its groups as a client.
    if (values->renew && !values->interface && !values->given[SETTING_rpc])
        words_append(&words, "--rpc=tcp://*:0", NULL);
    shoal_status status =
        child_start(started, memory_format("the coordinator"), &words, CHILD_RELAYED);
    string_array_free(&words);
    return status;
}

// As many of the site's hosts as the ranks fill, with the group's own slots. The caller frees it.
static host_list hosts_in_use(const launch_plan *plan, const group_site *site) {
    host_list used = {0};
    int left = plan->ranks;
    for (size_t index = 0; left > 0 && index < site->host_count; index++) {
        host_entry host = plan->hosts.items[site->first_host + index];
        host.slots = group_site_slots(&plan->hosts, site, index, plan->ranks, left);
        left -= host.slots;
        if (host.slots)
            ARRAY_PUSH(&used, host);
    }
    return used;
}

// "node1:8,node2:8", or without the slots.
static char *join_hosts(const host_list *hosts, bool with_slots) {
    byte_array list = {0};
    for (size_t index = 0; index < hosts->count; index++) {
        const host_entry *host = &hosts->items[index];
        char entry[sizeof host->name + 16];
        snprintf(entry, sizeof entry, with_slots ? "%s%s:%d" : "%s%s", index ? "," : "", host->name,
                 host->slots);
        bytes_append_text(&list, entry);
    }
    return list.items;
}

// As variables, these give way to the user's own, and to --mca.
static void set_mpi_defaults(const launch_plan *plan, int group) {
    setenv("OMPI_ALLOW_RUN_AS_ROOT", "1", false);
    setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1", false);
    // Ranks that spin on a shared core make a collective take milliseconds.
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", false);
    // hwloc would load OpenCL's drivers into mpirun. Those built on LLVM take SIGUSR1 for their
    // own, and a group would never hear that it is to leave.
    setenv("HWLOC_COMPONENTS", "-opencl", false);
    // After a death mpirun sleeps for two seconds, to give the other ranks time.
    if (plan->ranks == 1)
        setenv("OMPI_MCA_odls_base_sigkill_timeout", "0", false);
    // For mpirun's own daemons; ranks see to the rest.
    if (plan->values->interface)
        setenv("OMPI_MCA_oob_tcp_if_include", plan->interface.selector, false);
    // By default a user's jobs share one scratch folder, and race to make and to remove it. But
    // only the default has the host's name in it, which hosts with a common TMPDIR need.
    if (plan->values->launcher == LAUNCHER_SRUN || has_other_hosts(plan))
        return;
    char *scratch = memory_format("%s/shoal-mpi.%d.%s%d", process_temporary_folder(), getuid(),
                                  plan->mark, group);
    setenv("OMPI_MCA_orte_top_session_dir", scratch, true);
    free(scratch);
}

static void append_mpirun(string_array *words, const launch_plan *plan, const host_list *hosts) {
    words_append(words, "mpirun", "-np", NULL);
    ARRAY_PUSH(words, memory_format("%d", plan->ranks));
    bool strict = user_gave(plan, "|nooversubscribe|");
    for (size_t index = 0; index < hosts->count; index++)
        strict |= hosts->items[index].strict;
    if (!strict)
        words_append(words, "--oversubscribe", NULL);
    // mpirun would bind each of two ranks, with all its threads, to one core.
    if (!user_gave(plan, "|bind-to|"))
        words_append(words, "--bind-to", "none", NULL);
    if (hosts->count) {
        words_append(words, "--host", NULL);
        ARRAY_PUSH(words, join_hosts(hosts, true));
    }
}

// srun spreads ranks evenly, unless it is given the node of each.
static void append_nodes(string_array *words, const host_list *hosts, int ranks) {
    int nodes = (int)hosts->count, most = CEIL_DIV(ranks, nodes);
    bool is_even = true;
    host_list each = {0};
    for (const host_entry *host = hosts->items; host < hosts->items + nodes; host++) {
        is_even &= host->slots >= most;
        for (int slot = 0; slot < host->slots && (int)each.count < ranks; slot++)
            ARRAY_PUSH(&each, *host);
    }
    is_even |= (int)each.count < ranks;
    words_append(words, "--nodelist", NULL);
    ARRAY_PUSH(words, join_hosts(is_even ? hosts : &each, false));
    ARRAY_PUSH(words, memory_format("--nodes=%d", nodes));
    ARRAY_PUSH(words, is_even ? memory_format("--ntasks-per-node=%d", most)
                              : memory_format("--distribution=arbitrary"));
    free(each.items);
}

// Without --kill-on-bad-exit the others would outlive a dead rank; without --overlap a second group
// would wait for the first.
static void append_srun(string_array *words, const launch_plan *plan, const host_list *hosts) {
    words_append(words, "srun", "--mpi=pmix", "--kill-on-bad-exit=1", "--overlap",
                 "--cpu-bind=none", NULL);
    ARRAY_PUSH(words, memory_format("--ntasks=%d", plan->ranks));
    if (hosts->count)
        append_nodes(words, hosts, plan->ranks);
}

static shoal_status launch_ranks(const launch_plan *plan, int group, int life, settings_user user,
                                 child *started) {
    const settings *values = plan->values;
    set_mpi_defaults(plan, group);
    group_site site = plan->sites[group];
    host_list hosts = hosts_in_use(plan, &site);
    string_array words = {0};
    (values->launcher == LAUNCHER_SRUN ? append_srun : append_mpirun)(&words, plan, &hosts);
    free(hosts.items);
    for (size_t index = 0; index < plan->arguments.count; index++)
        words_append(&words, plan->arguments.items[index], NULL);
    shoal_status status = append_program(&words, "shoal-worker");
    if (user == FOR_DOCTOR_RANK)
        words_append(&words, "doctor", NULL);
    settings_forward(values, user, &words);
    if (user == FOR_WORKER)
        ARRAY_PUSH(&words, memory_format("--group-name=%s%d.%d", plan->mark, group, life));
    if (user == FOR_WORKER && values->prefill_groups)
        words_append(&words, group < values->prefill_groups ? "--role=prefill" : "--role=decode",
                     NULL);
    if (site.shares > 1) {
        ARRAY_PUSH(&words, memory_format("--host-shares=%d", site.shares));
        ARRAY_PUSH(&words, memory_format("--host-share=%d", site.share));
    }
    if (status == SHOAL_OK) {
        const char *launcher = words.items[0];
        char *name = values->groups > 1 ? memory_format("%s of group %d", launcher, group)
                                        : memory_format("%s", launcher);
        status = child_start(started, name, &words,
                             user == FOR_DOCTOR_RANK ? STDOUT_FILENO : CHILD_RELAYED);
    }
    string_array_free(&words);
    return status;
}

shoal_status launch_group(const launch_plan *plan, int group, int life, child *started) {
    return launch_ranks(plan, group, life, FOR_WORKER, started);
}

// Takes the prefix.
static bool begins_with(const char *text, char *prefix) {
    bool found = strncmp(text, prefix, strlen(prefix)) == 0;
    free(prefix);
    return found;
}

bool launch_is_group(const launch_plan *plan, int group, int life, const char *id) {
    return begins_with(id, memory_format("%s%d.%d@", plan->mark, group, life));
}

bool launch_is_of_job(const char *job, const char *id) {
    return begins_with(id, memory_format("job%s.", job));
}

shoal_status launch_jobs(const launch_plan *plan, child *started) {
    const settings *values = plan->values;
    string_array words = {0};
    TRY(append_program(&words, "shoal"));
    words_append(&words, "serve", NULL);
    settings_forward(values, FOR_SERVE, &words);
    words_append(&words, "--join", "--", NULL);
    for (int index = 0; index < values->tail_count; index++)
        words_append(&words, values->tail[index], NULL);
    shoal_status status =
        child_start(started, memory_format("the keeper of jobs"), &words, STDOUT_FILENO);
    string_array_free(&words);
    return status;
}

shoal_status launch_doctor(const launch_plan *plan, child *started) {
    return launch_ranks(plan, 0, 0, FOR_DOCTOR_RANK, started);
}
