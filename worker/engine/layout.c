#include "worker/engine/layout.h"

shoal_status layout_choose(int all_ranks, group_layout asked, int max_team, group_layout *chosen) {
    int tp = asked.tp, dp = asked.dp, pp = asked.pp ? asked.pp : 1, ranks = all_ranks / pp;
    if (all_ranks % pp)
        return FAIL(SHOAL_INVALID_ARGUMENT, "impossible layout: --pp %d does not divide %d ranks",
                    pp, all_ranks);
    const char *where = pp > 1 ? " in a stage (--pp)" : "";
    if (tp && dp && tp * dp != ranks)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "impossible layout: --tp %d and --dp %d make %d ranks, and there are %d%s", tp,
                    dp, tp * dp, ranks, where);
    if ((tp && ranks % tp) || (dp && ranks % dp))
        return FAIL(SHOAL_INVALID_ARGUMENT, "impossible layout: --%s %d does not divide %d ranks%s",
                    tp ? "tp" : "dp", tp ? tp : dp, ranks, where);
    if (!tp)
        tp = dp ? ranks / dp : max_team;
    while (ranks % tp)
        tp--;
    if (tp > max_team)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "impossible layout: a team of %d ranks (--tp), when this model's attention "
                    "splits at most %d ways; --dp puts further ranks to use",
                    tp, max_team);
    *chosen = (group_layout){tp, ranks / tp, pp};
    return SHOAL_OK;
}
