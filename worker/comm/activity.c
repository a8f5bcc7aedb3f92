#include "worker/comm/activity.h"

rank_activity activity;
