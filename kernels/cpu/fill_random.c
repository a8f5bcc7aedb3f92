#include "cpu/cpu.h"
#include "fill_cells.h"

enum {
    TASK_ROWS = 16
};

static void fill_rows(const void *context, int task, int thread) {
    (void)thread;
    const fill_random_args *args = context;
    int first = task * TASK_ROWS, rows = MIN(TASK_ROWS, args->block.rows - first);
    for (int row = first; row < first + rows; row++)
        fill_cells(args, row, 0, 1);
}

void cpu_fill_random(device *dev, const fill_random_args *args) {
    run_tasks(dev, CEIL_DIV(args->block.rows, TASK_ROWS), fill_rows, args);
}
