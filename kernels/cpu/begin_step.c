#include "cpu/cpu.h"

void cpu_begin_step(device *dev, const begin_step_args *args) {
    if (dev->measuring)
        return;
    for (int i = 0; i < args->count; i++) {
        planned_row planned = args->planned[i];
        if (planned.token == TOKEN_FROM_CURSOR) {
            planned.token = args->cursors[planned.row.slot].token;
            planned.row.position = args->cursors[planned.row.slot].position;
        }
        args->rows[i] = planned.row;
        args->tokens[i] = planned.token;
        args->positions[i] = planned.row.position;
    }
    for (int i = 0; i < *args->update_count; i++)
        args->page_table[args->updates[i].index] = args->updates[i].page;
}
