#include "worker/cache/pool.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum {
    BLOCKS = 6,
    NAMES = 12
};

// Several names share each bucket.
static block_name name_of(int number) {
    return (block_name){{(uint64_t)number % 3, (uint64_t)number}};
}

static int take_and_name(block_pool *pool, int number) {
    int block = pool_take(pool);
    pool_name(pool, block, name_of(number));
    pool_release(pool, block);
    return block;
}

static void nameless_blocks_go_first_and_then_the_least_recently_used(void **state) {
    (void)state;
    block_pool pool;
    pool_open(&pool, 5);
    int blocks[4];
    for (int i = 0; i < 4; i++)
        blocks[i] = take_and_name(&pool, i);
    pool_hold(&pool, blocks[0]);
    pool_release(&pool, blocks[0]);
    pool_demote(&pool, name_of(3));

    assert_int_equal(pool_take(&pool), 4);
    const int order[] = {3, 1, 2, 0};
    for (int i = 0; i < 4; i++) {
        assert_int_equal(pool_find(&pool, name_of(order[i])), blocks[order[i]]);
        assert_int_equal(pool_take(&pool), blocks[order[i]]);
        assert_int_equal(pool_find(&pool, name_of(order[i])), NO_BLOCK);
    }
    assert_int_equal(pool_take(&pool), NO_BLOCK);
    pool_close(&pool);
}

static void the_audit_finds_a_lost_reference(void **state) {
    (void)state;
    block_pool pool;
    pool_open(&pool, 2);
    pool_take(&pool);
    assert_int_equal(pool_audit(&pool, (int32_t[]){1, 0}), SHOAL_OK);
    assert_int_equal(pool_audit(&pool, (int32_t[]){0, 0}), SHOAL_INTERNAL);
    pool_close(&pool);
}

// What a pool should hold, in plain tables.
typedef struct ledger {
    int32_t references[BLOCKS];
    int block_of[NAMES];
} ledger;

static void take(block_pool *pool, ledger *books, int name) {
    int idle = pool->idle, block = pool_take(pool);
    assert_int_equal(block == NO_BLOCK, idle == 0);
    if (block == NO_BLOCK)
        return;
    assert_int_equal(books->references[block]++, 0);
    for (int i = 0; i < NAMES; i++)
        if (books->block_of[i] == block)
            books->block_of[i] = NO_BLOCK;
    if (name % 4) {
        pool_name(pool, block, name_of(name));
        books->block_of[name] = block;
    }
}

static void any_use_keeps_the_accounts(void **state) {
    (void)state;
    block_pool pool;
    pool_open(&pool, BLOCKS);
    ledger books = {0};
    for (int i = 0; i < NAMES; i++)
        books.block_of[i] = NO_BLOCK;
    unsigned seed = 1;
    for (int turn = 0; turn < 100000; turn++) {
        int choice = rand_r(&seed) % 12, name = rand_r(&seed) % NAMES,
            block = rand_r(&seed) % BLOCKS;
        if (choice < 3) {
            take(&pool, &books, name);
        } else if (choice == 3 && books.block_of[name] != NO_BLOCK) {
            pool_hold(&pool, books.block_of[name]);
            books.references[books.block_of[name]]++;
        } else if (choice == 4) {
            pool_forget(&pool, name_of(name));
            books.block_of[name] = NO_BLOCK;
        } else if (choice == 5) {
            pool_demote(&pool, name_of(name));
        } else if (books.references[block]) {
            pool_release(&pool, block);
            books.references[block]--;
        }
        assert_int_equal(pool_audit(&pool, books.references), SHOAL_OK);
        for (int i = 0; i < NAMES; i++)
            assert_int_equal(pool_find(&pool, name_of(i)), books.block_of[i]);
    }
    pool_close(&pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nameless_blocks_go_first_and_then_the_least_recently_used),
        cmocka_unit_test(the_audit_finds_a_lost_reference),
        cmocka_unit_test(any_use_keeps_the_accounts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
