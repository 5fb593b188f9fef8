/* What the slots hold, and which image counts. */

/* A stray is the old slot 1's image, after a firmware update has changed the slots' size and so
 * moved that slot. It is reached through slot 0. */
enum { IN_SLOT_0, STRAY, IN_SLOT_1, PLACES };

/* The arena's note: what the last load or save found. */
enum {
    MUST_LOAD, /* after init, and after a load that found nothing but could not read everything */
    GOOD_IN_SLOT_0, /* it holds the confirmed state */
    GOOD_IN_SLOT_1,
    NOTHING_TO_LOAD,
    SAVE_FAILED = 4
};

#define PROBE_BYTES 32

typedef struct {
    stream s;
    unsigned char *note;
    image images[PLACES];
    image *kept;  /* what a save must spare; a load takes it if it is confirmed */
    image *trial; /* unless there is none, or a save has come after it */
} survey;

static int is_whole(const image *each) { return each->state == TRIAL || each->state == CONFIRMED; }

/* Sequence numbers wrap around. */
static int is_older(const image *a, const image *b) {
    return a->sequence - b->sequence >= 0x80000000u;
}

/* Whether slot 1 now begins within what an earlier, larger slot 0 held. */
static int has_moved_closer(survey *v) {
    const image *first = &v->images[IN_SLOT_0];
    uint32_t probe, at = MODEL(CHECKPOINT_BYTES);
    if (first->slot_bytes <= at || v->images[IN_SLOT_1].state == CONFIRMED) return 0;
    probe = digest_of(&v->s, 1, 0, PROBE_BYTES);
    /* Not in the padding, which looks like any erased slot. */
    for (; at + IMAGE_PADDING <= first->slot_bytes; at += IMAGE_ALIGNMENT) {
        if (digest_of(&v->s, 0, at, at + PROBE_BYTES) == probe) return 1;
    }
    return 0;
}

static void find_stray(survey *v) {
    const image *first = &v->images[IN_SLOT_0];
    image *stray = &v->images[STRAY];
    const uint32_t limit = has_moved_closer(v) ? 2 * first->slot_bytes : MODEL(CHECKPOINT_BYTES);
    const uint32_t used = is_whole(first) ? first->slot_bytes : IMAGE_ALIGNMENT;
    stray->slot = 0;
    for (stray->start = used - used % IMAGE_ALIGNMENT; stray->start + 4 <= limit;) {
        read_image(&v->s, stray, 0);
        if (is_whole(stray)) return;
        stray->start += IMAGE_ALIGNMENT;
    }
    stray->state = BLANK;
    stray->sequence = 0;
}

CIRCLET_OUTLINE void choose(survey *v) {
    v->kept = v->images;
    v->trial = NULL;
    for (image *each = v->images; each < v->images + PLACES; each++) {
        const image_state best = v->kept->state;
        if (each->state > best || (each->state == best && !is_older(each, v->kept))) v->kept = each;
        if (each->state == TRIAL && !(v->trial && is_older(each, v->trial))) v->trial = each;
    }
    if (v->trial && v->kept->state == CONFIRMED && !is_older(v->kept, v->trial)) v->trial = NULL;
}

static int must_load(const survey *v) { return (*v->note & ~SAVE_FAILED) == MUST_LOAD; }

static int is_noted(const survey *v, int slot) {
    return (*v->note & ~SAVE_FAILED) == GOOD_IN_SLOT_0 + slot;
}

CIRCLET_OUTLINE void look(survey *v) {
    for (int slot = 0; slot < 2; slot++) {
        image *each = &v->images[slot ? IN_SLOT_1 : IN_SLOT_0];
        each->slot = slot;
        each->start = 0;
        read_image(&v->s, each, 0);
    }
    find_stray(v);
    /* Of two that cannot be read, the one that was good a while ago goes first. */
    for (image *each = v->images; each < v->images + PLACES; each++) {
        if (each->state == UNREADABLE) each->sequence = (uint32_t)is_noted(v, each->slot);
    }
    choose(v);
}

/* Returns whether the arguments will do. */
CIRCLET_OUTLINE int begin(survey *v, const void *arena, const API(flash) * flash,
                          int changes_flash) {
    if (!API(fingerprint)(arena) || !flash || !flash->read) return 0;
    if (changes_flash && !(flash->write && flash->erase)) return 0;
    v->s.arena = (void *)(uintptr_t)arena;
    v->s.flash = flash;
    v->s.slot = -1; /* so that no page is held */
    v->note = API(internal_note)(arena);
    look(v);
    return 1;
}

CIRCLET_OUTLINE int finds(const survey *v, image_state state) {
    for (int i = 0; i < PLACES; i++) {
        if (v->images[i].state == state) return 1;
    }
    return 0;
}
