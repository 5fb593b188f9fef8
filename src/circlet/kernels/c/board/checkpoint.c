/* Checkpoints that survive a power cut at any moment.
 *
 * An image is a run of little-endian words: the header, each weight and then each moment in the
 * order of API(read), and a CRC-32 of all that. The CRC comes last, so only a whole image counts.
 *
 * An export's NAME_checkpoint.c includes this, and defines API, MODEL and STATE_COUNT as for
 * model.c. */
#include <string.h>

#include "outline.h"

enum {
    MAGIC,
    VERSION,
    SEQUENCE,
    STEP,
    FINGERPRINT,
    COUNT = FINGERPRINT + 2,
    MOMENTS,
    HEADER_WORDS
};

#define PAGE_WORDS (MODEL(PAGE_BYTES) / 4)
#define ERASED 0xffffffffu
#define OVERLAP_MARK 0x4f544c43u /* "CLTO": erasing this slot would damage the other */

typedef enum { UNREADABLE, BLANK, MARKED, FOREIGN, WHOLE } slot_state;

/* Goes through a slot word by word. After a callback has failed, it does nothing. */
typedef struct {
    const void *arena;
    const API(flash) * flash;
    int slot, has_failed;
    uint32_t sequence; /* of the slot that was read last */
    uint32_t words, crc, page[PAGE_WORDS];
} stream;

OUTLINE void open_stream(stream *s, int slot) {
    s->slot = slot;
    s->has_failed = 0;
    s->words = 0;
    s->crc = 0xffffffffu;
}

static void add_to_crc(stream *s, uint32_t word) {
    s->crc ^= word;
    for (int bit = 0; bit < 32; bit++) s->crc = s->crc >> 1 ^ (s->crc & 1 ? 0xedb88320u : 0);
}

static uint32_t get_word(stream *s) {
    if (s->words % PAGE_WORDS == 0 && !s->has_failed) {
        s->has_failed = s->flash->read(s->flash->context, s->slot, 4 * s->words, s->page);
    }
    const uint32_t word = s->has_failed ? 0 : s->page[s->words % PAGE_WORDS];
    s->words++;
    add_to_crc(s, word);
    return word;
}

static void put_word(stream *s, uint32_t word) {
    s->page[s->words++ % PAGE_WORDS] = word;
    add_to_crc(s, word);
    if (s->words % PAGE_WORDS == 0 && !s->has_failed) {
        const uint32_t offset = 4 * (s->words - PAGE_WORDS);
        s->has_failed = s->flash->write(s->flash->context, s->slot, offset, s->page);
    }
}

OUTLINE void fill_header(uint32_t *header, const void *arena, uint32_t sequence) {
    header[MAGIC] = 0x44544c43u; /* "CLTD" */
    header[VERSION] = 1;
    header[SEQUENCE] = sequence;
    header[STEP] = API(step)(arena);
    memcpy(header + FINGERPRINT, API(fingerprint)(arena), 8);
    header[COUNT] = STATE_COUNT;
    header[MOMENTS] = MODEL(MOMENTS);
}

/* Moves every value: from the stream into `target`, or without one from the arena to the stream. */
static int move_values(stream *s, void *target) {
    for (int part = 0; part <= MODEL(MOMENTS); part++) {
        for (int tensor = 0; tensor < MODEL(TENSORS); tensor++) {
            for (size_t i = 0; i < API(tensor_size)(tensor); i++) {
                uint32_t word;
                float value;
                if (target) {
                    word = get_word(s);
                    memcpy(&value, &word, sizeof value);
                    if (API(write)(target, part, tensor, i, 1, &value) != MODEL(OK)) return 0;
                } else {
                    API(read)(s->arena, part, tensor, i, 1, &value);
                    memcpy(&word, &value, sizeof word);
                    put_word(s, word);
                }
            }
        }
    }
    return 1;
}

/* Reads a slot through. With a `target`, its values go there on the way. */
static slot_state read_slot(stream *s, int slot, void *target) {
    uint32_t header[HEADER_WORDS], ours[HEADER_WORDS], second[2], crc;
    open_stream(s, slot);
    for (int i = 0; i < HEADER_WORDS; i++) header[i] = get_word(s);
    fill_header(ours, s->arena, header[SEQUENCE]);
    ours[STEP] = header[STEP];
    /* A model has a second fingerprint, right after the one that is written. */
    memcpy(second, API(fingerprint)(s->arena) + 8, sizeof second);
    if (header[FINGERPRINT] == second[0] && header[FINGERPRINT + 1] == second[1]) {
        memcpy(ours + FINGERPRINT, second, sizeof second);
    }
    s->sequence = header[SEQUENCE];
    if (s->has_failed) return UNREADABLE;
    if (header[MAGIC] != ours[MAGIC]) return header[MAGIC] == OVERLAP_MARK ? MARKED : BLANK;
    for (int i = 0; i < HEADER_WORDS; i++) {
        if (header[i] != ours[i]) return header[MOMENTS] <= 2 ? FOREIGN : BLANK;
    }
    if (target) {
        if (!move_values(s, target)) return BLANK;
        API(set_step)(target, header[STEP]);
    } else {
        for (uint32_t i = 0; i < STATE_COUNT * (1u + MODEL(MOMENTS)); i++) get_word(s);
    }
    crc = ~s->crc;
    crc ^= get_word(s);
    return s->has_failed ? UNREADABLE : crc ? BLANK : WHOLE;
}

/* Returns the slot to prefer: the newer of two whole ones, or else the better one. */
static int survey(stream *s, const void *arena, const API(flash) * flash, slot_state *states,
                  uint32_t *sequences) {
    s->arena = arena;
    s->flash = flash;
    for (int slot = 0; slot < 2; slot++) {
        states[slot] = read_slot(s, slot, NULL);
        sequences[slot] = s->sequence;
    }
    if (states[0] == WHOLE && states[1] == WHOLE) return sequences[1] - sequences[0] < 0x80000000u;
    return states[1] >= states[0];
}

static int can_start(const void *arena, const API(flash) * flash) {
    return API(fingerprint)(arena) && flash && flash->read;
}

OUTLINE int erase(const stream *s, int slot) { return s->flash->erase(s->flash->context, slot); }

/* Into an erased slot. Returns whether the image reads back. */
static int write_image(stream *s, int slot, const uint32_t *header) {
    open_stream(s, slot);
    for (int i = 0; i < HEADER_WORDS; i++) put_word(s, header[i]);
    move_values(s, NULL);
    put_word(s, ~s->crc);
    while (s->words % PAGE_WORDS) put_word(s, ERASED);
    return !s->has_failed && read_slot(s, slot, NULL) == WHOLE;
}

/* Of all that a slot holds, even another export's image; 0 if it cannot be read. */
static uint32_t digest_of(stream *s, int slot) {
    uint32_t digest = 0;
    for (uint32_t offset = 0; offset < MODEL(CHECKPOINT_BYTES); offset += MODEL(PAGE_BYTES)) {
        if (s->flash->read(s->flash->context, slot, offset, s->page)) return 0;
        for (int i = 0; i < PAGE_WORDS; i++)
            digest = (digest ^ digest >> 15 ^ s->page[i]) * 0x01000193u;
    }
    return digest ? digest : 1;
}

/* Whether a change to the other slot has spared this one, which must hold a whole image. */
OUTLINE API(status) check_whole(stream *s, int slot) {
    const slot_state state = read_slot(s, slot, NULL);
    return state == WHOLE        ? MODEL(OK)
           : state == UNREADABLE ? MODEL(FLASH_ERROR)
                                 : MODEL(SLOTS_OVERLAP);
}

/* The same, for a slot that was found in this state and with this digest. */
static API(status) check_spared(stream *s, int slot, slot_state was, uint32_t digest) {
    const uint32_t now = digest_of(s, slot);
    if (now && now == digest) return MODEL(OK);
    if (was == WHOLE) return check_whole(s, slot);
    if (!digest) return MODEL(OK);
    return now ? MODEL(SLOTS_OVERLAP) : MODEL(FLASH_ERROR);
}

/* An erase has cost the only checkpoint. This writes the present one, and marks the other slot so
 * that no later save risks it. Both slots must have been erased. */
static API(status) rescue(stream *s, int slot, const uint32_t *header) {
    if (!write_image(s, slot, header)) return MODEL(SLOTS_OVERLAP);
    open_stream(s, !slot);
    for (int i = 0; i < PAGE_WORDS; i++) {
        if (get_word(s) != ERASED) return MODEL(SLOTS_OVERLAP); /* the page is the image's too */
    }
    open_stream(s, !slot);
    for (int i = 0; i < PAGE_WORDS; i++) put_word(s, OVERLAP_MARK);
    return MODEL(SLOTS_OVERLAP);
}

/* With nothing to lose, the image goes to each slot in turn, and must outlast an erase of the
 * other. */
static API(status) save_first(stream *s, const uint32_t *header) {
    API(status) status;
    if (erase(s, 1) || !write_image(s, 1, header) || erase(s, 0)) return MODEL(FLASH_ERROR);
    if ((status = check_whole(s, 1)) != MODEL(OK)) return status;
    if (!write_image(s, 0, header)) return MODEL(FLASH_ERROR);
    if ((status = check_whole(s, 1)) != MODEL(OK)) return status;
    return erase(s, 1) ? MODEL(FLASH_ERROR) : check_whole(s, 0);
}

static API(status) save_beside(stream *s, int kept, slot_state state, const uint32_t *header) {
    const uint32_t digest = digest_of(s, kept);
    const int slot = !kept;
    API(status) status;
    if (erase(s, slot)) return MODEL(FLASH_ERROR);
    if (state == WHOLE && check_spared(s, kept, state, digest) == MODEL(SLOTS_OVERLAP)) {
        (void)erase(s, kept); /* if it fails, only the mark is left out */
        return rescue(s, slot, header);
    }
    if (!write_image(s, slot, header)) return MODEL(FLASH_ERROR);
    if (state != UNREADABLE) return check_spared(s, kept, state, digest);

    /* If the other slot could be read again later, its sequence number might win. */
    if (erase(s, kept)) return MODEL(FLASH_ERROR);
    status = check_whole(s, slot);
    return status == MODEL(SLOTS_OVERLAP) && !erase(s, slot) ? rescue(s, slot, header) : status;
}

API(status) API(save)(const void *arena, const API(flash) * flash) {
    stream s;
    slot_state states[2];
    uint32_t sequences[2], header[HEADER_WORDS];
    int kept;
    if (!can_start(arena, flash) || !flash->write || !flash->erase) return MODEL(BAD_ARGUMENT);
    kept = survey(&s, arena, flash, states, sequences);
    /* A slot that cannot be read just now may hold the only checkpoint. */
    if (states[kept] != WHOLE && states[!kept] == UNREADABLE) kept = !kept;
    /* Also after another export's checkpoint, so that the host can tell which is newer. */
    fill_header(header, arena, states[kept] >= FOREIGN ? sequences[kept] + 1 : 1);
    if (states[kept] == BLANK || states[kept] == MARKED) return save_first(&s, header);
    if (states[!kept] == MARKED) return MODEL(SLOTS_OVERLAP);
    return save_beside(&s, kept, states[kept], header);
}

API(status) API(load)(void *arena, const API(flash) * flash) {
    stream s;
    slot_state states[2];
    uint32_t sequences[2];
    int slot;
    if (!can_start(arena, flash)) return MODEL(BAD_ARGUMENT);
    slot = survey(&s, arena, flash, states, sequences);
    if (states[slot] != WHOLE) {
        if (states[!slot] == UNREADABLE) return MODEL(FLASH_ERROR);
        return states[slot] == FOREIGN ? MODEL(OTHER_MODEL) : MODEL(NO_CHECKPOINT);
    }
    for (int tries = 0; tries < 2 && states[slot] == WHOLE; tries++, slot = !slot) {
        if (read_slot(&s, slot, arena) == WHOLE) return API(reset_gradients)(arena);
    }
    API(reset_weights)(arena);
    return MODEL(FLASH_ERROR);
}
