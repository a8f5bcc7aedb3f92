#include "worker/cache/cache.h"

#include "common/numbers.h"

#include <sodium.h>
#include <stdlib.h>

enum {
    SNAPSHOT_INTERVAL = 2048, // tokens of a prompt between routine snapshots
    LONG_PROMPT = 2048,
};

void cache_open(cache *self, cache_shape shape) {
    *self = (cache){.shape = shape};
    pool_open(&self->pages, shape.pages);
    pool_open(&self->snapshots, shape.snapshots);
    // A failure here leaves libsodium's portable code in use.
    (void)!sodium_init();
    randombytes_buf(&self->root, sizeof self->root);
}

void cache_close(cache *self) {
    pool_close(&self->pages);
    pool_close(&self->snapshots);
}

static void name_pages(const cache *self, cache_claim *claim, const int32_t *tokens, int pages) {
    size_t page_tokens = (size_t)self->shape.page_tokens;
    for (size_t page = claim->names.count; page < (size_t)pages; page++) {
        block_name name = page ? claim->names.items[page - 1] : self->root;
        crypto_generichash_state hash;
        crypto_generichash_init(&hash, NULL, 0, sizeof name);
        crypto_generichash_update(&hash, (const uint8_t *)&name, sizeof name);
        crypto_generichash_update(&hash, (const uint8_t *)(tokens + page * page_tokens),
                                  page_tokens * sizeof *tokens);
        crypto_generichash_final(&hash, (uint8_t *)&name, sizeof name);
        ARRAY_PUSH(&claim->names, name);
    }
}

static block_name name_before(const cache *self, const cache_claim *claim, int position) {
    return claim->names.items[position / self->shape.page_tokens - 1];
}

cache_hit cache_look_up(const cache *self, cache_claim *claim, const int32_t *tokens, int length) {
    cache_hit hit = {.snapshot = NO_BLOCK};
    if (!self->shape.reuses_prefixes)
        return hit;
    // The last token is always computed, for its logits.
    int page_tokens = self->shape.page_tokens, most = (length - 1) / page_tokens, pages = 0;
    name_pages(self, claim, tokens, most);
    while (pages < most && pool_find(&self->pages, claim->names.items[pages]) != NO_BLOCK)
        pages++;
    hit.length = hit.matched = pages * page_tokens;
    for (; self->shape.needs_snapshots && hit.length > 0; hit.length -= page_tokens) {
        hit.snapshot = pool_find(&self->snapshots, name_before(self, claim, hit.length));
        if (hit.snapshot != NO_BLOCK)
            break;
    }
    return hit;
}

static bool will_share_page(const cache_claim *claim, const cache_claim *other, size_t page) {
    return page < claim->names.count && page < other->names.count &&
           page >= (size_t)other->shared &&
           same_name(claim->names.items[page], other->names.items[page]);
}

bool cache_will_share(const cache *self, const cache_claim *claim, cache_hit hit,
                      const cache_claim *other) {
    size_t missed = (size_t)(hit.matched / self->shape.page_tokens);
    return will_share_page(claim, other, missed) ||
           (hit.length < hit.matched && other->fork == hit.matched &&
            will_share_page(claim, other, missed - 1));
}

bool cache_admit(cache *self, cache_claim *claim, cache_hit hit, int length, int spare) {
    int hit_pages = hit.length / self->shape.page_tokens;
    int needed = CEIL_DIV(length, self->shape.page_tokens);
    for (int i = 0; i < hit_pages; i++)
        needed -= pool_is_held(&self->pages, pool_find(&self->pages, claim->names.items[i]));
    if (needed + spare > self->pages.idle)
        return false;

    for (int i = 0; i < hit_pages; i++) {
        int page = pool_find(&self->pages, claim->names.items[i]);
        pool_hold(&self->pages, page);
        ARRAY_PUSH(&claim->pages, page);
    }
    // This only marks it as used: a step restores before it saves, so it need not stay held.
    if (hit.snapshot != NO_BLOCK) {
        pool_hold(&self->snapshots, hit.snapshot);
        pool_release(&self->snapshots, hit.snapshot);
    }
    claim->shared = hit_pages;
    claim->prompt_length = length;
    claim->fork = hit.matched;
    return cache_extend(self, claim, length);
}

bool cache_extend(cache *self, cache_claim *claim, int length) {
    while (claim->pages.count < (size_t)CEIL_DIV(length, self->shape.page_tokens)) {
        int page = pool_take(&self->pages);
        if (page == NO_BLOCK)
            return false;
        ARRAY_PUSH(&claim->pages, page);
    }
    return true;
}

// Snapshots are wanted where a later prompt is likely to part from this one. A long prompt is often
// a shared document and a short question, and any boundary of an answer may prove to be its last.
static bool wants_snapshot(const cache *self, const cache_claim *claim, int boundary) {
    int last = claim->prompt_length - 1;
    bool is_long = claim->prompt_length >= LONG_PROMPT;
    int landmarks[] = {claim->fork, last, is_long ? last - last / 16 : 0,
                       is_long ? last - last / 8 : 0};
    for (size_t i = 0; i < COUNT_OF(landmarks); i++)
        if (landmarks[i] - landmarks[i] % self->shape.page_tokens == boundary)
            return true;
    return boundary > last || boundary % SNAPSHOT_INTERVAL == 0;
}

int cache_next_snapshot(const cache *self, const cache_claim *claim, int from, int to) {
    int page_tokens = self->shape.page_tokens;
    if (!self->shape.snapshots)
        return 0;
    for (int boundary = ROUND_UP(from + 1, page_tokens); boundary <= to; boundary += page_tokens)
        if (wants_snapshot(self, claim, boundary))
            return boundary;
    return 0;
}

int cache_take_snapshot(cache *self, cache_claim *claim, int position) {
    int snapshot = pool_take(&self->snapshots);
    if (snapshot != NO_BLOCK)
        ARRAY_PUSH(&claim->unnamed, (unnamed_snapshot){position, snapshot});
    return snapshot;
}

static void share_snapshot(cache *self, cache_claim *claim, unnamed_snapshot taken) {
    int position = taken.position;
    pool_name(&self->snapshots, taken.snapshot, name_before(self, claim, position));
    pool_release(&self->snapshots, taken.snapshot);
    if (position <= claim->prompt_length)
        return;
    if (claim->last_in_answer)
        pool_demote(&self->snapshots, name_before(self, claim, claim->last_in_answer));
    claim->last_in_answer = position;
}

void cache_share(cache *self, cache_claim *claim, const int32_t *tokens, int length) {
    if (!self->shape.reuses_prefixes)
        return;
    int pages = length / self->shape.page_tokens;
    name_pages(self, claim, tokens, pages);
    for (; claim->shared < pages; claim->shared++)
        pool_name(&self->pages, claim->pages.items[claim->shared],
                  claim->names.items[claim->shared]);
    size_t kept = 0;
    for (size_t i = 0; i < claim->unnamed.count; i++) {
        if (claim->unnamed.items[i].position <= length)
            share_snapshot(self, claim, claim->unnamed.items[i]);
        else
            claim->unnamed.items[kept++] = claim->unnamed.items[i];
    }
    claim->unnamed.count = kept;
}

void cache_withdraw(cache *self, const cache_claim *claim) {
    for (size_t i = 0; i < claim->names.count; i++) {
        pool_forget(&self->pages, claim->names.items[i]);
        pool_forget(&self->snapshots, claim->names.items[i]);
    }
}

void cache_release(cache *self, cache_claim *claim) {
    // From the end, so that a prefix outlives what follows it.
    while (claim->pages.count)
        pool_release(&self->pages, claim->pages.items[--claim->pages.count]);
    while (claim->unnamed.count)
        pool_release(&self->snapshots, claim->unnamed.items[--claim->unnamed.count].snapshot);
    *claim = (cache_claim){.pages = claim->pages, .names = claim->names, .unnamed = claim->unnamed};
}

void cache_claim_free(cache_claim *claim) {
    free(claim->pages.items);
    free(claim->names.items);
    free(claim->unnamed.items);
}

static shoal_status audit_pool(const block_pool *pool, const int32_t *references,
                               const char *what) {
    if (pool_audit(pool, references) != SHOAL_OK)
        return FAIL(SHOAL_INTERNAL, "the accounts of %s are wrong: %s", what, status_message());
    return SHOAL_OK;
}

// A page that a sequence has yet to fill must be its own.
static shoal_status audit_writers(const cache_claim *claim, const int32_t *references) {
    for (size_t i = (size_t)claim->shared; i < claim->pages.count; i++)
        if (references[claim->pages.items[i]] != 1)
            return FAIL(SHOAL_INTERNAL, "page %d is shared before it is full",
                        claim->pages.items[i]);
    return SHOAL_OK;
}

shoal_status cache_audit(const cache *self, const cache_claim *const *claims, int count) {
    int32_t *pages = NEW(int32_t, (size_t)self->shape.pages + (size_t)self->shape.snapshots);
    int32_t *snapshots = pages + self->shape.pages;
    for (int i = 0; i < count; i++) {
        for (size_t page = 0; page < claims[i]->pages.count; page++)
            pages[claims[i]->pages.items[page]]++;
        for (size_t taken = 0; taken < claims[i]->unnamed.count; taken++)
            snapshots[claims[i]->unnamed.items[taken].snapshot]++;
    }
    shoal_status status = audit_pool(&self->pages, pages, "pages");
    if (status == SHOAL_OK)
        status = audit_pool(&self->snapshots, snapshots, "snapshots");
    for (int i = 0; i < count && status == SHOAL_OK; i++)
        status = audit_writers(claims[i], pages);
    free(pages);
    return status;
}
