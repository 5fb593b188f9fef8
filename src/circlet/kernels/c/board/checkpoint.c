/* Checkpoints that survive a power cut at any moment, and a firmware update.
 *
 * An export's NAME_checkpoint.c includes this, after it has defined the tables and the macros in
 * capitals. API and MODEL are as for model.c. */
#include <string.h>

/* Each builds on those before it. */
#include "slot_stream.h"

#include "slot_write.h"

#include "slot_read.h"

#include "slot_survey.h"

#include "slot_save.h"

static void note_kept(survey *v) {
    if (v->kept->state == CONFIRMED) *v->note = (unsigned char)(GOOD_IN_SLOT_0 + v->kept->slot);
}

/* Loads the newest image in that state; or the one before it, if it fails to read this time. */
CIRCLET_OUTLINE API(status) load(survey *v, image_state wanted) {
    API(status) status = finds(v, FOREIGN) ? MODEL(OTHER_MODEL) : MODEL(NO_CHECKPOINT);
    for (;;) {
        image *chosen = wanted == TRIAL ? v->trial : v->kept;
        if (!chosen || chosen->state != wanted) break;
        if (wanted == CONFIRMED) note_kept(v);
        if (chosen->findings & IS_UNFIT) return MODEL(NEEDS_RESTORE);
        API(reset_weights)(v->s.arena);
        v->s.held = 0;
        read_image(&v->s, chosen, 1);
        if (chosen->state == wanted) {
            note_kept(v); /* a trial went on from that one */
            return chosen->findings & HAS_SATURATED ? MODEL(SATURATED) : MODEL(OK);
        }
        API(reset_weights)(v->s.arena);
        status = MODEL(FLASH_ERROR);
        choose(v);
    }
    if (wanted == TRIAL) return status == MODEL(FLASH_ERROR) ? status : MODEL(NO_TRIAL);
    *v->note = finds(v, UNREADABLE) ? MUST_LOAD : NOTHING_TO_LOAD;
    return status;
}

API(status) API(save_as)(const void *arena, const API(flash) * flash, unsigned options) {
    survey v;
    const unsigned known = MODEL(ON_TRIAL) | MODEL(WITHOUT_MOMENTS);
    if (options & ~known || !begin(&v, arena, flash, 1)) return MODEL(BAD_ARGUMENT);
    if (v.kept->state == CONFIRMED && v.kept->findings & IS_UNFIT) return MODEL(NEEDS_RESTORE);
    return save(&v, options);
}

API(status) API(save)(const void *arena, const API(flash) * flash) {
    return API(save_as)(arena, flash, 0);
}

API(status) API(load)(void *arena, const API(flash) * flash) {
    survey v;
    return begin(&v, arena, flash, 0) ? load(&v, CONFIRMED) : MODEL(BAD_ARGUMENT);
}

API(status) API(load_trial)(void *arena, const API(flash) * flash) {
    survey v;
    return begin(&v, arena, flash, 0) ? load(&v, TRIAL) : MODEL(BAD_ARGUMENT);
}

/* The image is written again. A mark after it would be cheaper, but a cut could leave that half
 * written, and it could then be neither read nor written. */
API(status) API(confirm)(const void *arena, const API(flash) * flash) {
    survey v;
    const image *newest;
    if (!begin(&v, arena, flash, 1)) return MODEL(BAD_ARGUMENT);
    newest = v.trial ? v.trial : v.kept;
    if (!is_whole(newest) || newest->findings & (IS_UNFIT | WEIGHTS_DIFFER)) return MODEL(NO_TRIAL);
    return v.trial ? save(&v, newest->moments ? 0 : MODEL(WITHOUT_MOMENTS)) : MODEL(OK);
}

API(status) API(roll_back)(void *arena, const API(flash) * flash) {
    survey v;
    API(status) status;
    if (!begin(&v, arena, flash, 1)) return MODEL(BAD_ARGUMENT);
    if (v.kept->state == UNREADABLE && is_noted(&v, v.kept->slot)) return MODEL(FLASH_ERROR);
    API(reset_weights)(arena);
    status = load(&v, CONFIRMED);
    if (status == MODEL(FLASH_ERROR)) return status;
    if (status == MODEL(NO_CHECKPOINT)) status = MODEL(OK);
    if (!v.trial) return status;

    /* An earlier trial goes first, so that a cut does not bring it back. */
    for (int i = 0, slot = !v.trial->slot; i < 2; i++, slot = !slot) {
        const int is_spared = v.kept->state > TRIAL && v.kept->slot == slot;
        if (is_spared || v.images[slot ? IN_SLOT_1 : IN_SLOT_0].state != TRIAL) continue;
        if (erase_slot(&v.s, slot)) return MODEL(FLASH_ERROR);
    }
    look(&v);
    if (!v.trial) return status;
    /* No erase could remove it, so a newer save must overrule it. */
    return status == MODEL(OK) ? save(&v, 0) : MODEL(FLASH_ERROR);
}

API(status) API(erase)(void *arena, const API(flash) * flash) {
    survey v;
    int last;
    if (!begin(&v, arena, flash, 1)) return MODEL(BAD_ARGUMENT);
    API(reset_weights)(arena);
    /* The newest state goes last, so that a cut never brings back an older one. */
    last = v.kept->slot;
    if (v.images[last ? IN_SLOT_0 : IN_SLOT_1].state == UNREADABLE && is_noted(&v, !last)) {
        last = !last;
    }
    *v.note = NOTHING_TO_LOAD;
    if (is_whole(&v.images[STRAY]) && last == 0) {
        /* Slot 0 leads to two images, and its erase could spare either. A new one overrules both,
         * unless writing that would itself cost the newer. */
        if (v.kept->end <= MODEL(CHECKPOINT_BYTES)) {
            *v.note |= SAVE_FAILED;
            if (save(&v, MODEL(WITHOUT_MOMENTS)) == MODEL(FLASH_ERROR)) return MODEL(FLASH_ERROR);
            *v.note = NOTHING_TO_LOAD;
        }
        last = 1;
    }
    if (erase_slot(&v.s, !last) || erase_slot(&v.s, last)) return MODEL(FLASH_ERROR);
    look(&v);
    return finds(&v, CONFIRMED) || v.trial ? MODEL(FLASH_ERROR) : MODEL(OK);
}
