/* Saving, in such an order that a power cut never costs the kept image. */

/* OK if the slot holds the arena's state, and else the `otherwise` unless it cannot be read. */
CIRCLET_OUTLINE API(status) check_saved(stream *s, int slot, API(status) otherwise) {
    image saved;
    saved.slot = slot;
    saved.start = 0;
    read_image(s, &saved, 0);
    if (saved.state == UNREADABLE) return MODEL(FLASH_ERROR);
    return is_whole(&saved) && !saved.findings ? MODEL(OK) : otherwise;
}

/* Into an erased slot. Returns whether the image reads back. */
CIRCLET_OUTLINE int write_image(stream *s, int slot, const uint32_t *header) {
    put_image(s, slot, header);
    return !s->fault && check_saved(s, slot, MODEL(FLASH_ERROR)) == MODEL(OK);
}

static API(status) check_unharmed(stream *s, int slot) {
    return check_saved(s, slot, MODEL(SLOTS_OVERLAP));
}

/* An erase has cost the only checkpoint. This writes the present one, and marks the other slot so
 * that no later save risks it. Both slots must have been erased. */
CIRCLET_OUTLINE API(status) rescue(stream *s, int slot, const uint32_t *header) {
    const uint32_t mark_bytes = MODEL(PAGE_BYTES) < 4 ? 4 : MODEL(PAGE_BYTES);
    const uint32_t erased = digest_of(s, !slot, 0, mark_bytes);
    /* The mark's page may be the image's too. */
    if (write_image(s, slot, header) && digest_of(s, !slot, 0, mark_bytes) == erased) {
        open_stream(s, !slot, 0);
        put_word(s, OVERLAP_MARK);
        finish_page(s);
    }
    return MODEL(SLOTS_OVERLAP);
}

/* With nothing to lose, the image goes to each slot in turn, and must outlast an erase of the
 * other. It ends up in slot 0. */
static API(status) save_first(stream *s, const uint32_t *header) {
    API(status) status;
    if (erase_slot(s, 1) || !write_image(s, 1, header) || erase_slot(s, 0)) {
        return MODEL(FLASH_ERROR);
    }
    if ((status = check_unharmed(s, 1)) != MODEL(OK)) return status;
    if (!write_image(s, 0, header)) return MODEL(FLASH_ERROR);
    if ((status = check_unharmed(s, 1)) != MODEL(OK)) return status;
    return erase_slot(s, 1) ? MODEL(FLASH_ERROR) : check_unharmed(s, 0);
}

/* Of as much of the kept image as no change to the other slot should touch. */
CIRCLET_OUTLINE uint32_t digest_of_kept(stream *s, const image *kept) {
    const int is_within = is_whole(kept) && kept->end < MODEL(CHECKPOINT_BYTES);
    if (kept->start >= MODEL(CHECKPOINT_BYTES)) return 0;
    s->held = 0;
    return digest_of(s, kept->slot, kept->start, is_within ? kept->end : MODEL(CHECKPOINT_BYTES));
}

CIRCLET_OUTLINE API(status) check_spared(stream *s, const image *kept, uint32_t digest) {
    const uint32_t now = digest ? digest_of_kept(s, kept) : 0;
    if (now == digest) return MODEL(OK);
    return now ? MODEL(SLOTS_OVERLAP) : MODEL(FLASH_ERROR);
}

static API(status) save_beside(stream *s, const image *kept, const uint32_t *header) {
    const uint32_t digest = digest_of_kept(s, kept);
    const int slot = !kept->slot;
    API(status) status;
    if (erase_slot(s, slot)) return MODEL(FLASH_ERROR);
    if (is_whole(kept) && check_spared(s, kept, digest) == MODEL(SLOTS_OVERLAP)) {
        (void)erase_slot(s, kept->slot); /* if it fails, only the mark is left out */
        return rescue(s, slot, header);
    }
    if (!write_image(s, slot, header)) return MODEL(FLASH_ERROR);
    if (kept->state != UNREADABLE || header[HEADER_FLAGS] & FLAG_TRIAL) {
        return check_spared(s, kept, digest);
    }

    /* If the other slot could be read again later, its sequence number might win. */
    if (erase_slot(s, kept->slot)) return MODEL(FLASH_ERROR);
    status = check_unharmed(s, slot);
    if (status != MODEL(SLOTS_OVERLAP) || erase_slot(s, slot)) return status;
    return rescue(s, slot, header);
}

/* Whether a save would leave what the slots hold already. */
static int is_saved(const survey *v, unsigned options) {
    const image *newest = v->trial ? v->trial : v->kept;
    const uint32_t moments = options & MODEL(WITHOUT_MOMENTS) ? 0 : MODEL(MOMENTS);
    /* An image that cannot be read may be newer, and a stray is where the next save may hit it. */
    if (*v->note & SAVE_FAILED || finds(v, UNREADABLE) || newest->start) return 0;
    if (newest->state != CONFIRMED && !(newest->state == TRIAL && options & MODEL(ON_TRIAL))) {
        return 0;
    }
    return !newest->findings && newest->moments == moments;
}

CIRCLET_OUTLINE API(status) save(survey *v, unsigned options) {
    const image *kept = v->kept, *other = &v->images[kept->slot ? IN_SLOT_0 : IN_SLOT_1];
    const int is_first = kept->state <= MARKED, is_trial = options & MODEL(ON_TRIAL);
    uint32_t header[HEADER_WORDS], sequence = is_first ? 0 : kept->sequence;
    int slot = kept->slot;
    API(status) status = MODEL(OK);
    if (!is_first && other->state == MARKED) return MODEL(SLOTS_OVERLAP);
    if (kept->state == CONFIRMED) {
        if (must_load(v)) return MODEL(NOT_LOADED);
        /* An earlier firmware's larger image may reach into the other slot. */
        if (is_trial && !kept->slot && kept->end > MODEL(CHECKPOINT_BYTES)) {
            return MODEL(SLOTS_OVERLAP);
        }
    }
    /* What a failed save leaves behind is then the arena's own. */
    if (must_load(v) && kept->state < UNREADABLE) *v->note |= NOTHING_TO_LOAD;
    if (!is_saved(v, options)) {
        /* Also after another model's checkpoint, so that the host can tell which is newer. */
        fill_header(&v->s, header, sequence + 1, options);
        status = is_first ? save_first(&v->s, header) : save_beside(&v->s, kept, header);
        slot = is_first ? 0 : !slot;
    }
    if (status != MODEL(OK)) {
        *v->note |= SAVE_FAILED;
    } else {
        *v->note = (unsigned char)(is_trial ? *v->note & ~SAVE_FAILED : GOOD_IN_SLOT_0 + slot);
    }
    return status;
}
